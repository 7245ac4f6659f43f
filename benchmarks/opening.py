"""What compiling costs: `python -m benchmarks.opening [BENCHMARK ...]`.

EVO_BENCH_MODELS names the folder of exported models, as for benchmarks.attention. `first_opening`
compares this tree with the commit that EVO_BENCH_BASE names, which is by default HEAD.
"""

import contextlib
import functools
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import evo  # first, to turn onnxruntime's telemetry off

# isort: split
import numpy as np
import onnxruntime as ort
import psutil

from benchmarks.networks import NETWORKS
from benchmarks.pairs import main, report, seconds, settle
from benchmarks.work import data
from evo.frames.recipe import given_fields
from evo.models.lookup import find_model

ROOT = Path(__file__).parents[1]
OPEN = """
import pickle, sys, time
from evo import Engine, Preprocess
path, fields = pickle.load(sys.stdin.buffer)
started = time.perf_counter()
Engine(path, preprocess=fields and Preprocess(**fields)).close()
print(time.perf_counter() - started)
"""
OPEN_FROM_CACHE = """
import sys, time, numpy, psutil
from evo import Engine
started = time.perf_counter()
with Engine(sys.argv[1], backend="native") as engine:
    engine.infer(numpy.ones(engine.inputs[0].shape, numpy.float32))
    print(1e3 * (time.perf_counter() - started), psutil.Process().memory_info().rss / 1e6)
"""


def exported(name):
    return Path(os.environ["EVO_BENCH_MODELS"], name, "model.onnx")


@contextlib.contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, EVO_CACHE_DIR=cache):
        yield


def first_opening():
    """Time opening with defaults and an empty cache, in a new process, once for each tree."""
    base = os.environ.get("EVO_BENCH_BASE", "HEAD")
    square = evo.Preprocess(width=224, height=224, layout="NCHW")
    cases = {each.name: (find_model(each.reference).path, each.recipe) for each in NETWORKS}
    cases["dinov2-small"] = exported("dinov2-small"), square

    def opening(tree, path, recipe):
        given = pickle.dumps((path, recipe and given_fields(recipe)))
        with empty_cache():
            return float(
                subprocess.check_output([sys.executable, "-c", OPEN], input=given, cwd=tree)
            )

    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", base, "evo"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        for tree in ROOT, earlier:
            subprocess.run([sys.executable, "-m", "compileall", "-q", "evo"], cwd=tree, check=True)
        ratios = []
        for number, (name, case) in enumerate(cases.items()):
            took = {tree: opening(tree, *case) for tree in (ROOT, earlier)[:: (-1) ** number]}
            ratios.append(took[earlier] / took[ROOT])
            print(f"{name:14}{took[ROOT]:5.1f} s, {ratios[-1]:.2f}x as quick as {base}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x")


def cached_opening():
    """Time a new process from its imports to its first result, and read its resident memory."""
    for network in NETWORKS[:4]:
        command = [sys.executable, "-c", OPEN_FROM_CACHE, network.reference]
        _, *runs = (subprocess.check_output(command).split() for _ in range(6))  # one to compile
        milliseconds, megabytes = np.median(np.array(runs, float), axis=0)
        print(f"cached opening of {network.name}: {milliseconds:.0f} ms, {megabytes:.0f} MB")


def second_size():
    """Time a model's first size, with its opening, and then a smaller one. Read what that adds."""
    cases = {
        "yunet": (data() / "models/yunet.onnx", (480, 640), (448, 576)),
        "dinov2-small": (exported("dinov2-small"), (336, 448), (308, 420)),
        "detr-r50": (exported("detr-r50"), (480, 640), (448, 608)),
    }
    for name, (path, *sizes) in cases.items():
        recipe = evo.Preprocess(fit="short-side", short_side=sizes[0][0], layout="NCHW")
        started, times, resident = time.perf_counter(), [], []
        with empty_cache(), evo.Engine(path, preprocess=recipe) as engine:
            for size in sizes:
                engine.prepare(x := np.ones((1, 3, *size), np.float32))
                times.append(time.perf_counter() - started)
                assert engine.infer(x).backend == "native"
                resident.append(psutil.Process().memory_info().rss / 1e6)
                started = time.perf_counter()
        print(
            f"{name:14}{times[0]:5.1f} s, then {times[1]:.1f} s and {np.diff(resident)[0]:.0f} MB "
            f"more, for {path.stat().st_size / 1e6:.0f} MB of weights",
            flush=True,
        )


def ever_new_sizes():
    """Run 1,000 sizes once each, in blocks that take turns with a plain session of onnxruntime."""
    path, random = data() / "models/yunet.onnx", np.random.default_rng(0)
    sides = range(32, 32 * 21, 32)
    shapes = [(n, 3, h, w) for n in (1, 2, 3) for h in sides for w in sides]
    blocks = random.permutation(shapes)[:1000].reshape(20, 50, 4)
    with empty_cache(), evo.Engine(path) as engine:
        session, name = ort.InferenceSession(path), engine.inputs[0].name
        runs = engine.infer, lambda feed: session.run(None, feed)
        ratios, resident = [], []
        for number, block in enumerate(blocks):
            feeds, took = [{name: np.ones(shape, np.float32)} for shape in block], {}
            for run in runs[:: (-1) ** number]:
                settle()
                took[run] = seconds(lambda: list(map(run, feeds)))  # noqa: B023
            ratios.append(took[runs[1]] / took[runs[0]])
            feeds.clear()
            resident.append(psutil.Process().memory_info().rss / 1e6)
        report("1,000 sizes that never recur, against onnxruntime", ratios, "x")
        print(f"  {resident[4]:.0f} MB after 250, and {resident[-1]:.0f} MB after 1,000")
        print(f"  frames by backend: {engine.stats().devices['CPU'].backends}")


def one_photo():
    """Time `evo run MODEL photo.jpg` on an empty cache, and the same on onnxruntime."""
    photo = min((data() / "scenes").iterdir())
    for path in data() / "models/yolo11n_320.onnx", exported("detr-r50"), exported("vit-base"):
        took = []
        for flags in [], ["--backend", "onnxruntime"]:
            command = [sys.executable, "-m", "evo", "run", path, photo, *flags]
            with empty_cache():
                took.append(
                    seconds(
                        functools.partial(subprocess.run, command, check=True, capture_output=True)
                    )
                )
        print(f"{path.parent.name}/{path.name}: {took[0]:.1f} s; on onnxruntime {took[1]:.1f} s")


if __name__ == "__main__":
    main(first_opening, cached_opening, second_size, ever_new_sizes, one_photo)
