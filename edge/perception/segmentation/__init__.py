"""Compute severity and grade from a segmenter's masks."""
