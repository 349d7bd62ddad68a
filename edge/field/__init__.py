"""Field logs: writing, reading, replay and maps."""
