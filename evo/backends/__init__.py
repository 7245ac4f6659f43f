"""What runs a model on a device. registry.py lists the backends."""
