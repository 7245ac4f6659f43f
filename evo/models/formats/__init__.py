"""Reads what a model's own files state: one file for each library that writes them."""
