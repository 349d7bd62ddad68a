"""The inference backend interface, and one module for each runtime."""
