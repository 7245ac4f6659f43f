"""The sizes past which Evo refuses an input before it can exhaust time or memory."""

PIXELS = 2**27  # in an image or a video's frame: 134 megapixels
SIDE = 16_384  # of a model's input, or of raw video
TENSOR_BYTES = 2**31  # of a weight, an input, or an array in a file
MODEL_BYTES = 2**31 - 1  # of an .onnx file, which is all that protobuf reads
EXTERNAL_BYTES = 2**36  # of a model's external data
STREAMS = 1024  # of a device
DEVICES = 256  # in a descriptor
DESCRIPTOR_LENGTH = 4096
DOCUMENT_BYTES = 2**20  # of a config, a profile or a file of labels
DOCUMENT_VALUES = 200_000  # once YAML's aliases are expanded
DOCUMENT_DEPTH = 32  # likewise
PLANNED_FRAMES = 10**8
