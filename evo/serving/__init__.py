"""Serving of engines to other processes."""
