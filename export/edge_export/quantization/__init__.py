"""INT8: static for convolutional networks, dynamic for transformers."""
