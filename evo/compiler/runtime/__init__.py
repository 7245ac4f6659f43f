"""Loads compiled programs and runs them. It imports neither onnx nor LLVM."""
