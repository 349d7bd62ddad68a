"""Readers of field boundaries, exclusions and prescriptions."""
