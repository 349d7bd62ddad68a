"""Networks take uint8 NHWC BGR, and give NCHW grids by role. Class heads stay outside."""
