"""Engine, Runtime and Result, and a frame's way through them."""
