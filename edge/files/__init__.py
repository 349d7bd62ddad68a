"""Atomic writes, and the readers of TOML and CSV files."""
