"""The shipped configs. Each file has `get_config`, and none imports another."""
