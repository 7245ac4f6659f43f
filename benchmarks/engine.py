"""Evo's engine against bare InferenceSessions: `python -m benchmarks.engine`."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import evo  # first, to turn onnxruntime's telemetry off

# isort: split
import numpy as np
import onnxruntime as ort
import psutil

from benchmarks.pairs import main, pairs, report, seconds, speed_ratio
from evo.models.lookup import find_model

RESNET18 = find_model("resnet18").path
FEED = {"input": np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)}


def session(path, threads):
    """Open a session as fast as a default one, whose idle threads do not spin into Evo's time."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def repeated(times, function, *arguments):
    """Return a function that calls `function` that many times."""
    return lambda: [function(*arguments) for _ in range(times)]


def together(pool, works):
    """Return a function that runs all of `works` at once, and waits for them."""
    return lambda: [future.result() for future in [pool.submit(work) for work in works]]


@contextlib.contextmanager
def instances(count, run_mode):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(evo.Engine(RESNET18, run_mode=run_mode)) for _ in range(count)]


def infer_resnet18():
    with evo.Engine(RESNET18) as engine:
        bare = session(RESNET18, engine.plan.cpu_threads)
        ours, theirs = repeated(1, engine.infer, FEED), repeated(1, bare.run, None, FEED)
        speed_ratio("resnet18 infer / bare session", ours, theirs, 600, digits=3)


def overhead_on_mnist():
    if "EVO_TEST_DATA" not in os.environ:
        print("MNIST overhead: skipped, since EVO_TEST_DATA is not set")
        return
    path = Path(os.environ["EVO_TEST_DATA"], "models", "mnist.onnx")
    with evo.Engine(path) as engine:
        bare = session(path, engine.plan.cpu_threads)
        feed = {engine.inputs[0].name: np.zeros((1, 1, 28, 28), np.float32)}
        times = pairs(repeated(200, engine.infer, feed), repeated(200, bare.run, None, feed), 100)
        report("MNIST infer - bare session", ((a - b) / 200 * 1e6 for a, b in times), " µs", 0)


def four_instances():
    def settled(work):
        time.sleep(0.3)  # default sessions spin for a while after their last run
        return seconds(work)

    with instances(4, "throughput") as engines, ThreadPoolExecutor(4) as pool:
        sessions = [ort.InferenceSession(RESNET18) for _ in engines]
        ours = together(pool, [repeated(15, engine.infer, FEED) for engine in engines])
        theirs = together(pool, [repeated(15, bare.run, None, FEED) for bare in sessions])
        times = pairs(ours, theirs, 15, settled)
        report("4 throughput instances / 4 default sessions", (b / a for a, b in times), "x")


def footprint():
    def cores_used(work):
        started = time.process_time()
        return 1 / seconds(work) * (time.process_time() - started)

    memory = psutil.Process().memory_info
    with instances(1, "throughput:cpu_threads(1)") as [first], ThreadPoolExecutor(8) as pool:
        repeated(3, first.infer, FEED)()
        before = memory().rss
        with instances(7, "throughput:cpu_threads(1)") as more:
            works = [repeated(10, engine.infer, FEED) for engine in (first, *more)]
            cores = cores_used(together(pool, works))
            print(f"8 busy instances, cpu_threads(1): {cores:.2f} cores")
            print(f"7 more instances of resnet18: {(memory().rss - before) / 1e6:.1f} MB")
            print(f"8 idle instances: {cores_used(lambda: time.sleep(3)):.2%} of a core")


if __name__ == "__main__":
    main(footprint, infer_resnet18, overhead_on_mnist, four_instances)
