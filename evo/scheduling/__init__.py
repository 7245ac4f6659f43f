"""The thread budget, dispatch, device health and thread pools. Nothing here knows ONNX."""
