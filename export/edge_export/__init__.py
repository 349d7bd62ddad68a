"""Convert a trained graph to a bundle."""
