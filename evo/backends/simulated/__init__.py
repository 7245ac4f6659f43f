"""Devices that the machine lacks: their profiles, their cost model and their backend."""
