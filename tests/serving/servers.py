"""A real server on a thread, listening on a free loopback port."""

import contextlib
import http.client
import json
import socket
import threading
from dataclasses import dataclass

import uvicorn

from evo.serving.app import create_app
from evo.serving.http.connections import server_config
from evo.serving.http.limits import DEFAULT_LIMITS
from evo.serving.monitoring.activity import Activity
from tests.fakes import HANG, until
from tests.specs import hosted


class FixedEngines:
    """An EngineProvider whose engines never change."""

    def __init__(self, engines):
        self.engines = {name: hosted(engine) for name, engine in engines.items()}
        self.ready = True

    def use(self, name):
        return contextlib.nullcontext(self.engines[name])

    def activity(self, name):
        return Activity()


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json()["error"]


def read_reply(connection):
    """Read one reply from a socket."""
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


class Server:
    def __init__(self, app, limits, port=0):
        self.app = app
        self._socket = socket.create_server(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = self._socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"
        self.uvicorn = uvicorn.Server(server_config(app, limits, timeout_graceful_shutdown=1))
        self._thread = threading.Thread(target=self.uvicorn.run, args=([self._socket],))
        self._thread.start()
        until(lambda: self.uvicorn.started)

    @property
    def inference(self):
        return self.app._app.state.inference

    def request(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=HANG)
        with contextlib.closing(connection):
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        return self.request("POST", path, body, headers)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), HANG)

    def stop(self):
        """Stop listening and end every connection. Twice is harmless."""
        self.uvicorn.should_exit = True
        self._thread.join(HANG)
        self._socket.close()
        assert not self._thread.is_alive()


@contextlib.contextmanager
def serving(provider, limits=DEFAULT_LIMITS, **settings):
    """Serve an EngineProvider, or a dict of engines by name. `settings` go to `create_app`."""
    if isinstance(provider, dict):
        provider = FixedEngines(provider)
    server = Server(create_app(provider, limits=limits, **settings), limits)
    try:
        yield server
    finally:
        server.stop()
