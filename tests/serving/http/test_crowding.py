"""More quiet clients than `evo serve` has connections or file descriptors for."""

import contextlib
import json
import re
import socket
import subprocess
import sys

import psutil
import pytest

from tests.fakes import HANG, until
from tests.marks import slow
from tests.serving.servers import read_reply

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sets a limit on descriptors")
CLIENTS = 600
SERVE = """
import resource, sys
from evo.cli import main
resource.setrlimit(resource.RLIMIT_NOFILE, [int(sys.argv.pop(1))] * 2)
main()
"""


def request(path, method="GET", body=""):
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


@pytest.mark.slow
@pytest.mark.parametrize("descriptors", [96, slow(1024)])
def test_the_server_works_however_many_clients_are_quiet(double, descriptors):
    arguments = descriptors, "serve", double, "--backend", "onnxruntime", "--port", 0
    command = [sys.executable, "-c", SERVE, *map(str, arguments)]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(server.kill)
        port = next(int(m[1]) for line in server.stderr if (m := re.search(r"1:(\d+)$", line)))

        def send(data):
            connection = socket.create_connection(("127.0.0.1", port), HANG)
            connection.sendall(data)
            return connection

        def ask(*arguments):
            with send(request(*arguments)) as connection:
                return read_reply(connection)

        listeners = []
        for _ in range(CLIENTS):
            connection = stack.enter_context(send(request("/v1/events")))
            if connection.recv(12) == b"HTTP/1.1 200":
                listeners.append(connection)
            else:
                connection.close()
        refused = ask("/v1/events")
        assert refused.status == 503 and f"{len(listeners)} event listeners" in refused.error
        assert len(listeners) > descriptors / 4

        x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [4]}
        infer = f"/v2/models/{double.stem}/infer", "POST", json.dumps({"inputs": [x]})
        for start in b"", b"GET /v2 HT":
            with contextlib.ExitStack() as quiet:
                for _ in range(CLIENTS // 2):
                    quiet.enter_context(send(start))
                assert ask("/v2/health/live").status == 200
                assert ask(*infer).json()["outputs"][0]["data"] == [8]
                assert psutil.Process(server.pid).num_fds() < descriptors * 0.7

        def is_admitted():
            with send(request("/v1/events")) as connection:
                return connection.recv(12) == b"HTTP/1.1 200"

        assert not is_admitted()  # so every listener has kept its place
        listeners[0].close()
        until(is_admitted)
