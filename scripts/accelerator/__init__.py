"""The parts of check_accelerator.py."""
