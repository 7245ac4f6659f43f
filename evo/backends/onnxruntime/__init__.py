"""The backends that run on onnxruntime: the CPU, and its GPU execution providers."""
