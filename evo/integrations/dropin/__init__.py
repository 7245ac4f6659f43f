"""Evo's compiled code under programs that call onnxruntime themselves."""

# Under `evo accelerate`, this imports the modules here, so none of them may be half imported yet.
import onnxruntime  # noqa: F401
