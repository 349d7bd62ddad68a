"""Speed and fixes, from GNSS or the CAN bus."""
