"""Training with torch: datasets, one loop, and the networks."""
