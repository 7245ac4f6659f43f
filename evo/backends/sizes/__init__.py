"""Compiles a model whose input's size is free, for the sizes that really come."""
