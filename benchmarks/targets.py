"""Single figures that do not fit the table of peers: `python -m benchmarks.targets`."""

import contextlib
import gc
import time

import evo  # first, to turn onnxruntime's telemetry off

# isort: split
import onnxruntime as ort

from benchmarks.pairs import main, pairs, report, seconds, speed_ratio
from benchmarks.peers import settle
from benchmarks.rivals import Evo, Tutorial
from benchmarks.work import Case, models, noise, written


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
    """All of `infer` but the session's own `run`."""
    for mode in "latency", "throughput":
        report(f"Evo's own share of a resnet18 frame, {mode}", _shares(mode), "%")


def _shares(mode):
    with evo.Engine("resnet18", run_mode=mode) as engine:
        x, inside = noise(engine), []
        sessions, threads = (
            engine._lease.client.lanes[0].runner._sessions,
            engine.plan.devices[0].units[0],
        )
        session = sessions._idle[threads][0] if threads > 1 else sessions._single
        run = session.run

        def timed(*arguments):
            started = time.perf_counter()
            values = run(*arguments)
            inside.append(time.perf_counter() - started)
            return values

        session.run = timed
        whole = [seconds(lambda: engine.infer(x)) for _ in range(200)]
    return [100 * (1 - b / a) for a, b in zip(whole, inside, strict=True)]


def slow_device_first():
    model, count = models()["rfb320"], 600
    with evo.Engine(model, run_mode="throughput") as alone:
        frames = [noise(alone)] * count
        each = seconds(lambda: list(alone.map(frames))) / count
        mhz = evo.estimate(model, "FP32:CPU").macs / (50 * each) / 1e6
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
    path = models()["resnet50"]
    with evo.Engine("resnet50") as engine:
        x = noise(engine)

    def ours():
        gc.collect()  # so that no session is left to share
        started = time.perf_counter()
        with evo.Engine("resnet50") as engine:
            engine.infer(x)
            return time.perf_counter() - started

    def theirs():
        started = time.perf_counter()
        (session := ort.InferenceSession(path)).run(None, {"input": x})
        took = time.perf_counter() - started
        del session
        return took

    times = pairs(ours, theirs, 15, lambda side: side())
    report(
        "opening a cached resnet50 to its first result / a plain session",
        (b / a for a, b in times),
        "x",
    )


if __name__ == "__main__":
    main(tutorial_loop, own_share, slow_device_first, opening)
