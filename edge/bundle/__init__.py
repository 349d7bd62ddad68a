"""The bundle format: its manifest, reader and writer."""
