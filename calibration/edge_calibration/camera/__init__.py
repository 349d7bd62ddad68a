"""Camera calibration: lens, colour, geometry and delay."""
