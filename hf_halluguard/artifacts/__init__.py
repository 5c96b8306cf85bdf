"""The calibration format: save, load, find, check."""
