"""Finds the machine's devices, and chooses a backend for each."""
