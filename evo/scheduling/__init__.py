"""The thread budget, stream plans, dispatch and workers. Nothing here knows ONNX."""
