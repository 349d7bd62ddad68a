"""The calibration commands. Each imports its dependencies when it is called."""
