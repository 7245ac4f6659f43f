"""Runs several frames in one call, for a model that keeps them apart."""
