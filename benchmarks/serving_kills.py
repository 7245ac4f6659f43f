"""The events' part of the server's soak: `python -m benchmarks.serving_kills [KILLS]`.

Two cameras watch a dog run to and fro through zones and lines. The server is reloaded and killed
at random moments, while a webhook's receiver fails, hangs up and refuses, and a listener resumes
the event stream. Whatever either of them was told must be in the store, and the other way round.
"""

import contextlib
import http.client
import itertools
import json
import math
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from benchmarks.server_process import running_server
from evo.cameras.event_json import event_fields
from evo.cameras.store.query import Query
from evo.cameras.store.reader import StoreReader
from tests import clips, nets
from tests.cameras.stores import Receiver, sql
from tests.tasks.test_detect import NAMES

FPS, LAP_SECONDS, CLIP_SECONDS = 20, 3, 15
REFUSED_EVERY = 37  # by `seq`
FAILING_SHARE = 0.03
LAST_RUN_SECONDS = 300


def write_media(folder):
    """Write a clip whose brightness swings, and a detector whose dog's x follows the brightness."""
    text = """g (float[1,3,h,w] x) => (float[1,7,1] y) {
        brightness = ReduceMean<keepdims=0>(x)
        moved = Mul(step, brightness)
        y = Add(dog, moved) }"""
    dog, step = np.float32([[12, 32, 12, 12, 0.9, 0, 0], [40, 0, 0, 0, 0, 0, 0]])[:, None, :, None]
    nets.save(folder / "m.onnx", text, NAMES, dog=dog, step=step)
    times = [frame / FPS for frame in range(FPS * CLIP_SECONDS)]
    levels = (round(127 + 127 * math.sin(math.tau * time / LAP_SECONDS)) for time in times)
    clips.write(folder / "a.mp4", [clips.flat(level, 64, 64) for level in levels], times=times)


def write_config(path, url, generation):
    """Each generation replaces the engine and one zone, so that cameras restart with a reload."""
    task = {"task": "detect", "decoder": "yolov8", "score": 0.3 + generation % 2 / 10}
    camera = {
        "source": "a.mp4",
        "live": True,
        "zones": {
            "all": {"points": [[0, 0], [1, 0], [1, 1], [0, 1]], "dwell": 1},
            f"left {generation % 2}": [[0, 0], [0.5, 0], [0.5, 1], [0, 1]],
        },
        "lines": {f"x {x}": [[x, 0], [x, 1]] for x in (0.4, 0.5, 0.6)},
    }
    document = {
        "engines": {"dogs": {"model": "m.onnx", "backend": "onnxruntime", "postprocess": task}},
        "cameras": {"door": camera, "yard": camera},
        "events": {"store": "soak.db", "snapshots": True, "webhooks": [url]},
    }
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps(document))
    draft.replace(path)


def flaky(rng):
    def answer(event):
        if rng.random() < FAILING_SHARE:
            return rng.choice([500, 503, 429, None])
        time.sleep(rng.random() * 0.01)
        return 204 if event["seq"] % REFUSED_EVERY else 422

    return answer


def listen(port, heard):
    """Add events to `heard` from where it left off, until the server ends."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        position = {"Last-Event-ID": str(heard[-1]["seq"] if heard else 0)}
        connection.request("GET", "/v1/events", headers=position)
        for line in connection.getresponse():
            if line.startswith(b'data: {"source"') and line.endswith(b"\n"):
                heard.append(json.loads(line.removeprefix(b"data: ")))


@contextlib.contextmanager
def run(config, heard, kill):
    with running_server(config, kill) as (server, port):
        listener = threading.Thread(target=listen, args=(port, heard))
        listener.start()
        yield server
    listener.join()
    log = config.with_suffix(".log").read_text()
    assert "Traceback" not in log and "error:" not in log, log


def check_visits(events):
    """Check that every enter has one leave, and that no id comes back after a restart."""
    visits, highest = defaultdict(list), Counter()
    for event in events:
        if event.kind in ("enter", "leave"):
            visits[event.source, event.name, event.id].append(event.kind)
        if (event.name, event.kind) == ("all", "enter"):
            assert event.id > highest[event.source], event
            highest[event.source] = event.id
    for visit, kinds in visits.items():
        assert kinds == ["enter", "leave"] * (len(kinds) // 2), (visit, kinds)


def soak_events(kills=50):
    rng, heard, generations = random.Random(0), [], itertools.count()
    with tempfile.TemporaryDirectory() as name, Receiver(flaky(random.Random(1))) as receiver:
        config, store = Path(name, "soak.json"), StoreReader(Path(name, "soak.db"))
        write_media(config.parent)
        write_config(config, receiver.url, next(generations))
        for _ in range(kills):
            with run(config, heard, kill=True) as server:
                time.sleep(rng.uniform(0, 4))
                write_config(config, receiver.url, next(generations))
                server.send_signal(signal.SIGHUP)
                time.sleep(rng.uniform(0, 3))
        document = json.loads(config.read_text())
        config.write_text(json.dumps(document | {"cameras": {}}))
        with run(config, heard, kill=False):  # only to deliver what is left
            deadline = time.monotonic() + LAST_RUN_SECONDS
            while sql(store.path, "SELECT seq FROM outlets") != [(store.summary().last_seq,)]:
                assert time.monotonic() < deadline, "the receiver did not catch up"
                time.sleep(0.1)
        events, counts = list(store.all_events(Query())), store.counts(Query(), "day")
        assert sql(store.path, "PRAGMA integrity_check") == [("ok",)]

    repeats = len(receiver.accepted) - len(set(receiver.accepted))
    print(
        f"{len(events):,} events through {kills} kills. The receiver had {len(receiver.tried):,} "
        f"requests, took {len(set(receiver.accepted)):,} events, and took {repeats} of them twice."
    )
    stored = [event_fields(event) for event in events]
    assert stored and [event.seq for event in events] == list(range(1, len(events) + 1))
    assert heard == stored
    assert all(
        json.loads(body) == stored[json.loads(body)["seq"] - 1] for *_, body in receiver.requests
    )
    assert receiver.tried == sorted(receiver.tried), "an event came out of order"
    assert set(receiver.accepted) == {event.seq for event in events if event.seq % REFUSED_EVERY}
    assert repeats <= kills
    assert sum(row.count for row in counts) == len(events)
    check_visits(events)


if __name__ == "__main__":
    soak_events(*map(int, sys.argv[1:]))
