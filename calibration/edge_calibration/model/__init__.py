"""Calibration of a trained model on labelled images."""
