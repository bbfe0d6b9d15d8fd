"""A trained model: loading it, its answers, their calibration and their scores."""
