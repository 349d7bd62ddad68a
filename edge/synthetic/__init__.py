"""Synthetic rows and corruptions for the demo, probes, training, tests and benchmarks."""
