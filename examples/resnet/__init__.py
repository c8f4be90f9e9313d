"""ResNet-18, a convolutional classifier."""
