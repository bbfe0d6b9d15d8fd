"""Writing files safely, CSV, and threads for the host's work."""
