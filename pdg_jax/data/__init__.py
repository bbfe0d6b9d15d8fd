"""Files to batches. Each kind of source becomes a manifest, which is prepared once, split, and then sampled."""
