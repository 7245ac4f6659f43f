"""Evo inside other libraries' programs."""
