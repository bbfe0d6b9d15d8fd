"""Plan many runs and carry them out."""
