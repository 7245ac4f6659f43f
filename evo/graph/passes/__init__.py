"""Every rewrite of an ONNX graph."""
