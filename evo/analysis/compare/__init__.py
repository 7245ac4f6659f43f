"""Comparing two engines or two arrays."""
