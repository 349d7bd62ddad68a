"""Convert images to findings with a bundle's model."""
