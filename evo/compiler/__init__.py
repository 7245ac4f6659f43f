"""Compiles an ONNX graph to machine code for one CPU. docs/compiler.md walks through the stages.

Only `runtime` is needed to run what has been compiled, and it imports neither onnx nor LLVM.
"""
