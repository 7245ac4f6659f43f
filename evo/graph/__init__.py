"""Reading, analysing and splitting ONNX graphs.

The graphs are onnx's own protobuf messages, and not onnx-ir's. With onnx-ir 1.2, loading a 346 MB
ViT, cleaning it and opening it in onnxruntime took 2.9 s of CPU time and 1,420 MB, against 2.2 s
and 1,050 MB. By way of a file, the times were equal and it took 790 MB against 715.
"""
