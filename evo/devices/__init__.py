"""Device profiles and their cost model, and the backends that run models."""
