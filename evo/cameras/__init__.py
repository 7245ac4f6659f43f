"""Cameras, their tracks, zones and lines, and the events that those give."""
