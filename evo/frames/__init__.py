"""Pixel formats, decoding, sources and preprocessing."""
