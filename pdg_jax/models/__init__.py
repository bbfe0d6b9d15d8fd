"""The networks: a ViT, the prompt modules, and the classifier that holds them."""
