"""Image decoding, geometric transforms and quality checks."""
