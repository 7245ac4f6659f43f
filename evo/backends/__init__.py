"""The backends, which run a model on a device. registry.py lists them."""
