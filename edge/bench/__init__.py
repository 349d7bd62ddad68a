"""Timing on the device that will do the work."""
