"""Labelled photos to augmented training batches."""
