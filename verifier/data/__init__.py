"""Rows on disk to packed batches: layouts, the prompt format, the sampler and packing."""
