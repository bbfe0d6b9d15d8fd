"""The networks: a ViT, a ResNet, the prompt modules, and the classifier that holds them."""
