"""The sizes past which Evo refuses an input before it can exhaust time or memory."""

PIXELS = 2**27  # pixels in an image or a video frame (134 megapixels)
SIDE = 16_384  # width or height of a model's input, or of raw video
TENSOR_BYTES = 2**31  # size of a weight, an input, or an array in a file
MODEL_BYTES = 2**31 - 1  # size of an .onnx file; protobuf reads no more
EXTERNAL_BYTES = 2**36  # size of a model's external data
STREAMS = 1024  # streams on one device
BATCH_FRAMES = 1024  # frames in one call
DEVICES = 256  # devices in one descriptor
DESCRIPTOR_LENGTH = 4096  # characters in a descriptor
DOCUMENT_BYTES = 2**20  # size of a config, profile or label file
DOCUMENT_VALUES = 200_000  # values in a config or profile, with YAML's aliases expanded
DOCUMENT_DEPTH = 32  # levels of nesting in a config or profile
PLANNED_FRAMES = 10**8  # frames in one capacity plan
