"""A trained model, and its predictions for images."""
