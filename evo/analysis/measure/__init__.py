"""Measuring an engine's speed on this machine."""
