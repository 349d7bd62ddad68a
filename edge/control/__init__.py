"""Convert timestamped events to commands, without any clock, socket or thread."""
