"""What the server costs over an engine in this process: `python -m benchmarks.serving`.

Throughput is in frames for each second of CPU time, so the client's own work is left out.
"""

import contextlib
import http.client
import itertools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import evo
from benchmarks.pairs import main, pairs, report, seconds
from benchmarks.server_process import running_server
from benchmarks.work import data, written

CLIENTS = 8
FRAMES = 128  # in one sample; a process's CPU time is counted in steps of 10 ms
PAIRS = 12


@contextlib.contextmanager
def both_sides(run_mode):
    """Open the same config here and in a server. Give the engine, the server and its port."""
    engine = {
        "model": str(data() / "models/yolox_nano.onnx"),
        "run_mode": run_mode,
        "postprocess": {"task": "detect", "decoder": "yolox"},
    }
    config = written("serve.json", json.dumps({"engines": {"objects": engine}}).encode())
    with evo.load_config(config) as engines, running_server(config) as (server, port):
        yield engines["objects"], server, port


def jpegs(count):
    photos = [path.read_bytes() for path in sorted(data().glob("photos/*.JPEG"))[:count]]
    return list(itertools.islice(itertools.cycle(photos), count))


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port))


def predict(connection, jpeg):
    connection.request("POST", "/v1/engines/objects/predict", jpeg)
    reply = connection.getresponse()
    body = reply.read()
    assert reply.status == 200, body
    return body


def throughput():
    photos = jpegs(FRAMES)
    with both_sides("throughput") as (engine, server, port), ThreadPoolExecutor(CLIENTS) as pool:
        found = set()  # the number of objects, which must be the same on both sides

        def send(share):
            with connect(port) as connection:
                return [predict(connection, jpeg) for jpeg in share]

        def served():
            before = sum(server.cpu_times()[:2])
            shares = list(pool.map(send, [photos[n::CLIENTS] for n in range(CLIENTS)]))
            used = sum(server.cpu_times()[:2]) - before
            found.add(sum(len(json.loads(row)["value"]) for rows in shares for row in rows))
            return used

        def in_process():
            before = time.process_time()
            found.add(sum(len(result.value) for result in engine.map(photos)))
            return time.process_time() - before

        times = list(pairs(served, in_process, PAIRS, measure=lambda side: side()))
    assert len(found) == 1, found
    name = f"yolox_nano, JPEG, {CLIENTS} clients: served / in-process throughput"
    report(name, (local / remote for remote, local in times), "x")
    report("  CPU time for a frame, in-process", (t / FRAMES * 1e3 for _, t in times), " ms")
    report("  CPU time for a frame, served", (t / FRAMES * 1e3 for t, _ in times), " ms")


def latency():
    photos = jpegs(24)
    with both_sides("latency") as (engine, _, port), connect(port) as connection:

        def median_ms(run):
            return statistics.median(seconds(partial(run, jpeg)) for jpeg in photos) * 1e3

        served = partial(median_ms, partial(predict, connection))
        in_process = partial(median_ms, engine.infer)
        times = list(pairs(served, in_process, PAIRS, measure=lambda side: side()))
    name = "yolox_nano, JPEG, one client on loopback: added latency"
    report(name, (remote - local for remote, local in times), " ms")
    report("  latency in-process", (local for _, local in times), " ms")


if __name__ == "__main__":
    main(throughput, latency)
