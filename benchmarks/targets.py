"""Single figures that do not fit the table of peers: `python -m benchmarks.targets`."""

import contextlib
import functools
import time
from concurrent.futures import ProcessPoolExecutor

import evo  # first, to turn onnxruntime's telemetry off

# isort: split
import numpy as np
import onnxruntime as ort

from benchmarks.pairs import main, pairs, report, seconds, settle, speed_ratio
from benchmarks.rivals import Evo, Tutorial
from benchmarks.work import Case, models, noise, written
from evo.compiler.runtime.program import Flags
from evo.engine.engine import engine_core


def settled(work):
    settle()
    return seconds(work)


def tutorial_loop():
    for mode in "throughput", "latency":
        case = Case("rfb320", "bgr", mode)
        [work], theirs = case.shares(), Tutorial(case)
        with contextlib.closing(Evo(case)) as ours:
            times = pairs(lambda: ours(work, 0), lambda: theirs(work, 0), 11, settled)  # noqa: B023
            report(f"1080p into rfb320, {mode} / the tutorial loop", (b / a for a, b in times), "x")


def own_share():
    """Measure Evo's overhead: the time in `infer` outside the compiled code, less a bare call's."""
    for mode in "latency", "throughput":
        ours, bare, frame = _outside_the_kernels(mode)
        report(f"Evo's own share of a resnet18 frame, {mode}", 100 * (ours - bare) / frame, "%")
        report("  in microseconds", 1e6 * (ours - bare), "", 0)


def _outside_the_kernels(mode):
    """Return the overheads of `infer` and of a bare call, and the kernels' time, in seconds."""
    with evo.Engine("resnet18", run_mode=mode, backend="native") as engine:
        x, inside = noise(engine), []
        runner = engine_core(engine).bindings[0].runner
        [executable] = getattr(runner, "usual", runner).stages
        run, threads = executable.run, engine.plan.devices[0].units[0]

        def timed(*arguments):
            started = time.perf_counter()
            values = run(*arguments)
            inside.append(time.perf_counter() - started)
            return values

        def outside(work):
            """Time the second of two calls, so that caches are as in a loop of this side alone."""
            work()
            return seconds(work) - inside[-1]

        executable.run = timed
        bare = functools.partial(timed, {"input": x}, threads, Flags())
        times = pairs(lambda: engine.infer(x), bare, 200, outside)
        return *np.transpose(list(times)), np.median(inside)


def slow_device_first():
    model, count = models()["rfb320"], 600
    with evo.Engine(model, run_mode="throughput") as alone:
        frames = [noise(alone)] * count
        per_frame = np.median([seconds(lambda: list(alone.map(frames))) for _ in range(5)]) / count
        mhz = evo.estimate(model, "FP32:CPU").macs / (50 * per_frame) / 1e6
        text = f'name = "SLOW"\nformats = ["FP32"]\nclock_mhz = {mhz}\nmacs_per_cycle.default = 1'
        settings = {
            "simulate": "always",
            "runtime": evo.Runtime(profiles=[written("slow.toml", text.encode())]),
        }
        for policy in "earliest-finish", "round-robin":
            with evo.Engine(
                model, "FP32:SLOW,CPU", "throughput", dispatch=policy, **settings
            ) as both:
                speed_ratio(
                    f"{policy}, a simulated 50x slower device first / CPU alone",
                    lambda: list(both.map(frames)),
                    lambda: list(alone.map(frames)),
                    11,
                )


def opening():
    """Time opening a model, each time in a new process, as the heap's history would sway it."""
    path, x = models()["resnet50"], np.ones((1, 3, 224, 224), np.float32)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:

        def in_new_process(side, model):
            return lambda: pool.submit(side, model, x).result()

        ours, theirs = in_new_process(_open_engine, "resnet50"), in_new_process(_open_session, path)
        ratios = [b / a for a, b in pairs(ours, theirs, 15, lambda side: side())]
    report("opening a cached resnet50 to its first result / a plain session", ratios, "x")


def _open_engine(model, x):
    engine_class, started = evo.Engine, time.perf_counter()  # which imports it
    with engine_class(model) as engine:
        engine.infer(x)
        return time.perf_counter() - started


def _open_session(path, x):
    started = time.perf_counter()
    session = ort.InferenceSession(path)
    session.run(None, {"input": x})
    return time.perf_counter() - started


if __name__ == "__main__":
    main(tutorial_loop, own_share, slow_device_first, opening)
