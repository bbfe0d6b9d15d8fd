"""A trained model, and its answers for images."""
