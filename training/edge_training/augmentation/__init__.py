"""Geometric, photometric and synthetic changes to training samples."""
