"""Calibration without torch: cameras, thresholds, the lesion forest and few-shot heads."""
