"""Metrics, and measuring a model on a labelled set."""
