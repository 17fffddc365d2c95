"""Token ids to batches: the index, the sampler, packing and load balance."""
