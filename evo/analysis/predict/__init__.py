"""Predicting speed on devices that need not be present."""
