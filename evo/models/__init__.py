"""Loading, checking, cleaning, counting and caching ONNX graphs."""
