"""Writing files safely, buckets, CSV, progress and threads."""
