"""A soak of the real server: `python -m benchmarks.serving_soak [REQUESTS [KILLS]]`.

More clients than the queues hold send numbered requests to two engines, while SIGHUP replaces
both. Every reply must be a 429 or the right answer to that very request. Some clients of `flaky`
vanish; none of `steady` does, so the frames that it ran must equal its answers exactly.

Then serving_kills.py kills a server with cameras again and again, while a receiver fails.
"""

import asyncio
import itertools
import json
import random
import re
import signal
import statistics
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server_process import running_server
from benchmarks.serving_kills import soak_events
from tests import nets

CLIENTS = 32
VANISHING_SHARE = 0.06  # of the requests to `flaky`
BACK_OFF_SECONDS = 0.05
RELOADS = 100
MAX_GROWTH = 1.05  # of resident memory, from the second quarter of the run to the last
HANG_SECONDS = 60


def write_config(path, generation):
    """Write engines whose queues differ from the last generation's, so a reload replaces them."""
    engine = {"model": "double.onnx", "max_pending": 10 + generation % 2, "postprocess": "none"}
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps({"engines": {"steady": engine, "flaky": engine}}))
    draft.replace(path)


def request_bytes(engine, number):
    x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [number]}
    body = json.dumps({"id": str(number), "inputs": [x]})
    head = f"POST /v2/models/{engine}/infer HTTP/1.1\r\nHost: localhost\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


async def read_outcome(reader, number):
    """Read one reply and check it. A second reply to a request would fail the next one's check."""
    head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
    reply = json.loads(await reader.readexactly(int(re.search(r"content-length: (\d+)", head)[1])))
    if head.startswith("http/1.1 429") and "retry-after: " in head:
        return "refused"
    assert head.startswith("http/1.1 200"), (head, reply)
    assert (reply["id"], reply["outputs"][0]["data"]) == (str(number), [2 * number]), reply
    return "answered"


async def vanish(port, request, rng):
    """Hang up in the middle of a request, or after all of it."""
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    is_whole = rng.random() < 0.5
    writer.write(request if is_whole else request[: rng.randrange(len(request))])
    await asyncio.sleep(rng.random() * 0.005)
    writer.transport.abort()
    return "abandoned" if is_whole else "cut short"


async def client(port, numbers, counts, rng):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for number in numbers:
        engine = rng.choice(["steady", "flaky"])
        request = request_bytes(engine, number)
        if engine == "flaky" and rng.random() < VANISHING_SHARE:
            outcome = await vanish(port, request, rng)
        else:
            writer.write(request)
            outcome = await asyncio.wait_for(read_outcome(reader, number), HANG_SECONDS)
        counts[engine, outcome] += 1
        if outcome == "refused":  # or refusals, being quick, would be most of the run
            await asyncio.sleep(BACK_OFF_SECONDS)
    writer.write_eof()
    assert await reader.read() == b"", "a reply that nobody asked for"
    writer.close()


async def soak(server, port, config, total):
    """Send all the requests. Return their outcomes, and the server's memory at each reload."""
    counts, memory = Counter(), []

    async def reload_regularly():
        for generation in itertools.count(1):
            while counts.total() < generation * total / RELOADS:
                await asyncio.sleep(0.02)
            memory.append(server.memory_info().rss / 2**20)
            write_config(config, generation)
            server.send_signal(signal.SIGHUP)

    reloader = asyncio.create_task(reload_regularly())
    numbers = iter(range(total))
    await asyncio.gather(*(client(port, numbers, counts, random.Random(n)) for n in range(CLIENTS)))
    reloader.cancel()
    return counts, memory


def read_metrics(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return [sample for family in families for sample in family.samples]


def metric(samples, name, **labels):
    """Return the sum of a metric's series that have these labels."""
    values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    assert values, f"no metric {name} {labels}"
    return int(sum(values))


def soak_requests(total):
    with tempfile.TemporaryDirectory() as folder:
        nets.double(Path(folder, "double.onnx"))
        config = Path(folder, "soak.json")
        write_config(config, 0)
        with running_server(config) as (server, port):
            started = time.perf_counter()
            counts, memory = asyncio.run(soak(server, port, config, total))
            elapsed = time.perf_counter() - started
            time.sleep(1)  # for the last reload, and the last abandoned frames
            samples, connections = read_metrics(port), server.net_connections()
        log = config.with_suffix(".log").read_text()

    ran = {
        name: metric(samples, "evo_engine_frames_total", engine=name, status="completed")
        for name in ("steady", "flaky")
    }
    reloads = metric(samples, "evo_reloads_total", status="success")
    quarter = len(memory) // 4
    early = statistics.median(memory[quarter : 2 * quarter])
    late = statistics.median(memory[-quarter:])
    print(f"{counts.total():,} requests and {reloads} reloads in {elapsed:.0f} s")
    for name, frames in ran.items():
        outcomes = [f"{n:,} {kind}" for (to, kind), n in sorted(counts.items()) if to == name]
        print(f"{name}: {', '.join(outcomes)}; the engine ran {frames:,}")
    print(f"resident memory: {early:.1f} MiB in the second quarter, {late:.1f} MiB in the last")

    assert counts.total() == total
    assert ran["steady"] == counts["steady", "answered"]
    assert 0 <= ran["flaky"] - counts["flaky", "answered"] <= counts["flaky", "abandoned"]
    assert counts["steady", "refused"] and reloads, "the run had no overload, or no reload"
    assert metric(samples, "evo_reloads_total", status="failure") == 0, log
    assert metric(samples, "evo_engine_pending_frames") == 0
    assert len(connections) <= 2, connections  # the listener, and the reader of the metrics
    assert "Traceback" not in log, log
    assert late <= early * MAX_GROWTH


def main(requests=100_000, kills=50):
    soak_requests(requests)
    soak_events(kills)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
