"""Events to store, a hub to store them in, and a real HTTP server that receives webhooks."""

import contextlib
import json
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from evo.cameras.event_hub import EventHub
from evo.cameras.event_settings import read_event_settings
from evo.cameras.settings import CameraSettings
from evo.cameras.store.writer import Entry
from evo.cameras.tracking.events import Event
from tests.fakes import until

GATE = CameraSettings("a.mp4", "a.mp4", "dogs", lines=(("gate", ((0, 0), (1, 1))),))


def event(kind="in", id=1, utc="2026-05-04T09:30:00.000+00:00", **fields):
    return Event("door", 1.0, "gate", kind, id, "dog", utc=utc)._replace(**fields)


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def configure(hub, folder, **table):
    settings = read_event_settings({"store": "site.db", **table}, folder / "site.toml")
    hub.open_store(settings, [GATE])
    hub.configure(settings)


@contextlib.contextmanager
def open_hub(folder, **table):
    """Yield a hub whose [events] table has these keys, and whose store is site.db by default."""
    with contextlib.closing(EventHub()) as hub:
        configure(hub, folder, **table)
        yield hub


def store_events(hub, events):
    hub.recorder.add("door", map(Entry.of, events), [])
    until(lambda: not hub.recorder.waiting)


class Receiver(ThreadingHTTPServer):
    """`answer` takes an event's fields, and returns a status, or None to hang up."""

    def __init__(self, answer=lambda event: 204, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer, self.reply_headers = answer, {}
        self.requests, self.accepted = [], []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/hook"
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A sender that is stopped hangs up."""

    @property
    def tried(self):
        return [json.loads(body)["seq"] for _, _, body in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        fields = json.loads(body)
        self.server.requests.append((self.path, dict(self.headers), body))
        if status := self.server.answer(fields):
            if status < 300:
                self.server.accepted.append(fields["seq"])
            self.send_response(status)
            for name, value in self.server.reply_headers.items():
                self.send_header(name, value)
            self.end_headers()

    def log_message(self, *_):
        pass
