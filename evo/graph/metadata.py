"""Evo's entries in an ONNX file's metadata. Importing this does not import onnx."""

FORMAT_KEY = "evo.format"
"""The entry in which a converted file names its format."""
