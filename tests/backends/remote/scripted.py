"""A loopback server for `nets.double`, whose replies a test can replace with wrong ones."""

import contextlib
import json
import socket
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from evo._util.wire_tensors import JSON_LENGTH_HEADER

TENSOR = {"datatype": "FP32", "shape": [-1]}


def reply(body, status=200, **headers):
    """Return the bytes of a reply. A dict becomes JSON, and `_` in a header's name becomes `-`."""
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"Content_Length": len(body), **headers}
    lines = [
        f"{name.replace('_', '-')}: {value}\r\n"
        for name, value in headers.items()
        if value is not None
    ]
    return f"HTTP/1.1 {status} Status\r\n{''.join(lines)}\r\n".encode() + body


def output(**fields):
    return {"outputs": [{"name": "y", "datatype": "FP32", "shape": [1], "data": [2], **fields}]}


def binary_reply(data, size, shape, **headers):
    text = json.dumps(output(shape=shape, parameters={"binary_data_size": size})).encode()
    return reply(text + data, Inference_Header_Content_Length=len(text), **headers)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        self.server.connections.append(self.connection)
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        self.wfile.write(
            reply({"extensions": self.server.extensions})
            if self.path == "/v2"
            else self.server.metadata
        )

    def do_POST(self):
        self.server.requests.append((self.path, self.headers))
        body = self.rfile.read(int(self.headers["Content-Length"]))
        length = int(self.headers.get(JSON_LENGTH_HEADER, len(body)))
        self.server.documents.append(json.loads(body[:length]))
        [given] = self.server.documents[-1]["inputs"]
        given = {"data": np.frombuffer(body[length:], np.float32).tolist()} | given
        doubled = reply(output(shape=given["shape"], data=[2 * x for x in given["data"]]))
        answer = self.server.script.popleft() if self.server.script else doubled
        if callable(answer):
            answer(self)
        else:
            self.wfile.write(answer)

    def log_message(self, *arguments):
        pass


class ScriptedServer(ThreadingHTTPServer):
    """It answers inferences from `script`, with bytes or by a function, and then rightly."""

    daemon_threads = False

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}/v2/models/m"
        self.script, self.requests, self.connections = deque(), [], []
        self.documents, self.extensions = [], ["binary_tensor_data"]
        self.client_left = threading.Event()
        self.describe()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def describe(self, **fields):
        tensors = {"inputs": [{"name": "x", **TENSOR}], "outputs": [{"name": "y", **TENSOR}]}
        self.metadata = reply(tensors | fields)

    def inferences(self):
        return sum(path.endswith("/infer") for path, _ in self.requests)

    def encodings(self):
        return ["JSON" if "data" in each["inputs"][0] else "binary" for each in self.documents]

    def hang_up(self):
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *details):
        self.shutdown()
        self.hang_up()
        self.server_close()
