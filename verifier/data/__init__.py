"""Files to batches, in four stages with a folder each. The modules here are the terms that all stages share."""
