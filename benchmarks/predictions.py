"""Predictions against measurements, and split models: `python -m benchmarks.predictions`."""

import contextlib
import itertools
import statistics
import time
from functools import partial

import numpy as np

import evo
from benchmarks.networks import NETWORKS
from benchmarks.pairs import main, report, seconds, speed_ratio
from benchmarks.work import written
from evo._util.timing import measure_interleaved
from evo.analysis.measure.timing import measure_latency, run_load
from evo.analysis.predict.calibrate import calibrate
from evo.analysis.predict.capacity_planning import plan
from evo.analysis.predict.deployment import deploy
from evo.graph.passes.input_shapes import fix_input_shapes
from evo.models.lookup import find_model
from tests import clips, nets

SLOW = 'name = "{}"\nformats = ["FP32"]\nclock_mhz = {}\nmacs_per_cycle = {{ default = 1 }}'


def slow_devices(**clocks):
    """Return a tiny network, a runtime with devices that dwarf the host's time, and an input."""
    body = " ".join(f"c{n} = Conv(t{n}, w)  t{n + 1} = Relu(c{n})" for n in range(6))
    text = f"g (float[1,16,4,4] t0) => (float[1,16,4,4] t6) {{ {body} }}"
    model = nets.save(written("tiny.onnx", b""), text, w=nets.noise(16, 16, 1, 1))
    profiles = [written(f"{n}.toml", SLOW.format(n, mhz).encode()) for n, mhz in clocks.items()]
    return model, evo.Runtime(profiles=profiles), np.ones((1, 16, 4, 4), np.float32)


def calibrated_cpu(rounds=3):
    """Compare predictions with measurements, in turns so that drift does not pass for error."""
    with contextlib.ExitStack() as stack:
        measures = {}
        for network in NETWORKS:
            [shape] = network.shapes.values()
            inputs = [np.random.default_rng(0).random(shape, np.float32)]
            for mode, measure in ("latency", measure_latency), ("throughput", _seconds_a_frame):
                engine = stack.enter_context(_open_for_tensors(network, mode))
                engine.infer(inputs[0])
                measures[network.name, mode] = partial(measure, engine, inputs, 0.2)
        results = [
            (_calibrate_and_predict(), measure_interleaved(measures, 3)) for _ in range(rounds)
        ]
    errors = {key: [] for key in measures}
    for estimates, real in results:
        for name, estimate in estimates.items():
            for mode, time_taken in ("latency", estimate.seconds), ("throughput", 1 / estimate.fps):
                errors[name, mode].append(100 * (time_taken / real[name, mode] - 1))
    for (name, mode), percents in errors.items():
        report(f"{name} {mode}, error of the predicted time", percents, "%", 0)
    for mode in "latency", "throughput":
        sizes = np.abs([errors[network.name, mode] for network in NETWORKS])
        report(f"median error over the models, {mode}", np.median(sizes, axis=0), "%", 1)
    within = [
        estimate.fps_range[0] <= 1 / real[name, "throughput"] <= estimate.fps_range[1]
        for estimates, real in results
        for name, estimate in estimates.items()
    ]
    print(f"throughputs within the estimate's range: {sum(within)} of {len(within)}")


def _open_for_tensors(network, mode):
    """Open a network on Evo's own kernels, at a fixed size and with no preprocessing to time."""
    model = network.reference
    if network.recipe and network.recipe.width:  # the file leaves the size free
        graph = find_model(model).load_graph()
        fix_input_shapes(graph, network.shapes)
        model = written(f"{network.name}_{mode}.onnx", graph.SerializeToString())
    return evo.Engine(model, "FP32:CPU", mode, backend="native", runtime=evo.Runtime())


def _calibrate_and_predict():
    profile = calibrate("CPU", None, 0, 15)
    runtime = evo.Runtime(profiles=[written("cpu.toml", profile.encode())])
    return {
        network.name: evo.estimate(network.reference, "FP32:CPU", runtime, shapes=network.shapes)
        for network in NETWORKS
    }


def _seconds_a_frame(engine, inputs, duration):
    return 1 / run_load([engine], inputs, duration).fps


def overlap():
    model, runtime, x = slow_devices(FRONT=0.5, BACK=0.5)
    settings = {"split_at": ["t3"], "runtime": runtime, "simulate": "always"}
    with evo.Engine(model, "FP32:FRONT,BACK", **settings) as engine:
        speed_ratio(
            "two simulated layer groups, overlapped / one after the other",
            lambda: list(engine.map([x] * 40)),
            lambda: [engine.infer(x) for _ in range(40)],
            5,
        )


def plan_against_a_run(cameras=6, duration=10):
    model, runtime, x = slow_devices(QUICK=0.5, SLOW=0.2)
    deployment, mode = (
        deploy(model, "FP32:QUICK,SLOW", runtime),
        evo.parse_run_mode("throughput"),
    )
    for fps, policy in itertools.product((3, 8), ("round-robin", "earliest-finish")):
        planned = plan(deployment, mode, policy, cameras, fps, duration, 2)
        settings = {"dispatch": policy, "runtime": runtime, "simulate": "always"}
        with evo.Engine(model, "FP32:QUICK,SLOW", mode, **settings) as engine:
            lags = _measure_camera_lags(engine, x, cameras, fps, duration)
        print(
            f"{cameras} cameras at {fps} fps, {policy}, planned / run on simulated devices: "
            f"throughput {planned.delivered / len(lags):.3f}, "
            f"p50 {planned.latency.p50 / statistics.median(lags):.3f}, "
            f"p95 {planned.latency.p95 / np.percentile(lags, 95):.3f}"
        )


def _measure_camera_lags(engine, x, count, fps, duration):
    """Return the lag of each frame that a Pipeline delivers from evenly staggered live clips."""
    black = np.zeros((16, 16, 3), np.uint8)
    times = [n / fps for n in range(fps * (duration + 5))]
    clip = clips.write(written("clip.mp4", b""), [black] * len(times), times=times)
    began, sources, starts = time.perf_counter(), {}, {}
    for n in range(count):
        time.sleep(max(0, began + n / count / fps - time.perf_counter()))
        sources[n] = evo.open_source(clip, live=True)
        next(sources[n])
        starts[n] = time.perf_counter()
    # The first seconds, in which the pipeline starts and devices are probed, are left out.
    lags, start = [], time.perf_counter() + 3
    end = start + duration
    with evo.Pipeline(sources, lambda frame: engine.infer(x)) as items:
        for item in itertools.takewhile(lambda _: time.perf_counter() < end, items):
            if (now := time.perf_counter()) >= start:
                lags.append(now - starts[item.source] - item.frame.time)
    return lags


def plan_at_scale():
    units = [f"{kind}.{n}" for kind in ("MYRIAD", "GPU") for n in range(32)]
    mode = evo.parse_run_mode("throughput")
    for model, policy in itertools.product(
        ("resnet18", "resnet50"), ("round-robin", "earliest-finish")
    ):
        deployment = deploy(model, f"FP16:{','.join(units)}")
        took = seconds(partial(plan, deployment, mode, policy, 1000, 15, 60, 2))
        print(f"planning 1,000 cameras on 64 devices, {model}, {policy}: {took:.1f} s")


if __name__ == "__main__":
    main(calibrated_cpu, overlap, plan_against_a_run, plan_at_scale)
