"""Serves a folder's ONNX files with KServe on loopback, and prints the port.

It runs in KServe's own environment, which the Makefile builds. `ModelServer.start` would listen on
every address, so its REST server is given a socket instead.
"""

import socket
import sys
from pathlib import Path

import kserve
import onnxruntime
from kserve.protocol.rest.server import RESTServer
from kserve.utils.numpy_codec import from_np_dtype


class OnnxModel(kserve.Model):
    def __init__(self, path):
        super().__init__(path.stem)
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.ready = True

    def predict(self, payload, headers=None):
        feed = {tensor.name: tensor.as_numpy() for tensor in payload.inputs}
        arrays = self.session.run(None, feed)
        outputs = [
            kserve.InferOutput(spec.name, list(array.shape), from_np_dtype(array.dtype), array)
            for spec, array in zip(self.session.get_outputs(), arrays, strict=True)
        ]
        return kserve.InferResponse(
            payload.id,
            self.name,
            outputs,
            use_binary_outputs=payload.use_binary_outputs,
            requested_outputs=payload.request_outputs,
        )


if __name__ == "__main__":
    server = kserve.ModelServer(enable_grpc=False)
    for path in Path(sys.argv[1]).glob("*.onnx"):
        server.register_model(OnnxModel(path))
    rest = RESTServer(
        "kserve.model_server:app", server.dataplane, server.model_repository_extension, 0
    )
    listener = socket.create_server(("127.0.0.1", 0))
    print("port", listener.getsockname()[1], flush=True)
    sys.stdout = sys.stderr
    rest.run([listener])
