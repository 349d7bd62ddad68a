"""Disease classes from features or scores."""
