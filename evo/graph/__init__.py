"""Reading, analysing and splitting ONNX graphs."""
