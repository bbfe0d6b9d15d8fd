"""Scores, calibration and linear heads, computed from arrays. Nothing here imports JAX or touches a file."""
