"""Evo on tensors, against the faster of onnxruntime and OpenVINO.

python -m benchmarks.kernels [NETWORK or FILE.onnx ...] [FP32 | BF16 | I8 ...] [MODE ...]

The modes are `single` (one thread), `throughput` and `latency`. With no format, all three run.
"""

import contextlib
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import evo  # noqa: F401  (first, to turn telemetry off)

# isort: split
import numpy as np
import onnxruntime as ort
import openvino as ov

from benchmarks.networks import chosen_networks
from benchmarks.pairs import print_machine, seconds, settle
from benchmarks.work import CORES

MODES = {"single": "latency:cpu_threads(1)", "throughput": "throughput", "latency": "latency"}
USUAL_MODES = {"FP32": list(MODES), "BF16": ["single"], "I8": ["single"]}
ROUNDS, SAMPLE_SECONDS = 11, 0.12


def evo_side(stack, network, format, mode):
    engine = stack.enter_context(network.engine(format, MODES[mode]))
    if mode == "throughput":
        return lambda frames: list(engine.map(frames)), engine.plan.devices[0]
    return lambda frames: [engine.infer(x) for x in frames], engine.plan.devices[0]


def onnxruntime_side(stack, path, mode):
    options = ort.SessionOptions()
    options.intra_op_num_threads = CORES if mode == "latency" else 1
    options.log_severity_level = 3
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    map_frames = stack.enter_context(ThreadPoolExecutor(CORES)).map if mode == "throughput" else map
    return lambda frames: list(map_frames(lambda feed: session.run(None, feed), frames))


def openvino_side(path, mode, default_precision):
    settings = {"PERFORMANCE_HINT": "THROUGHPUT" if mode == "throughput" else "LATENCY"}
    settings |= {"INFERENCE_NUM_THREADS": 1} if mode == "single" else {}
    settings |= {} if default_precision else {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = ov.Core().compile_model(path, "CPU", settings)
    request, queue = compiled.create_infer_request(), ov.AsyncInferQueue(compiled, 2 * CORES)

    def run(frames):
        for feed in frames:
            if mode == "throughput":
                queue.start_async(feed, share_inputs=True)
            else:
                request.infer(feed, share_inputs=True, share_outputs=True)
        queue.wait_all()

    return run


def measure(network, format, mode):
    """Return Evo's plan, its seconds a frame, and its speed over each rival in each round."""
    random = np.random.default_rng(0)
    feed = {name: random.random(shape, np.float32) for name, shape in network.shapes.items()}
    path = network.for_peers(format)
    with contextlib.ExitStack() as stack:
        ours, plan = evo_side(stack, network, format, mode)
        sides = {"Evo": ours, "onnxruntime": onnxruntime_side(stack, path, mode)}
        if format != "BF16":
            sides["OpenVINO"] = openvino_side(path, mode, default_precision=False)
        if format != "FP32":  # where it can, OpenVINO computes float layers in BF16 by default
            sides["OpenVINO's default"] = openvino_side(path, mode, default_precision=True)
            sides["own FP32"], _ = evo_side(stack, network, "FP32", mode)
        if format == "I8":
            sides["onnxruntime FP32"] = onnxruntime_side(stack, network.for_peers("FP32"), mode)
        for side in sides.values():
            side([feed] * CORES)
        count = CORES * max(round(SAMPLE_SECONDS / seconds(lambda: ours([feed] * CORES))), 1)
        times = defaultdict(list)
        for number in range(ROUNDS):
            for name in reversed(sides) if number % 2 else sides:
                settle()
                times[name].append(seconds(lambda side=sides[name]: side([feed] * count)))
    ratios = {name: np.divide(times[name], times["Evo"]) for name in sides if name != "Evo"}
    return plan, statistics.median(times["Evo"]) / count, ratios


def report(networks, format, mode):
    print(f"\n{format}, {mode}")
    medians = defaultdict(list)
    for network in networks:
        plan, taken, ratios = measure(network, format, mode)
        others = {name: ratios.pop(name) for name in list(ratios) if name.endswith("FP32")}
        peer = min(ratios, key=lambda name: np.median(ratios[name]))
        cells = []
        for name, values in {"faster peer": ratios[peer], **others}.items():
            low, median, high = np.percentile(values, [25, 50, 75])
            medians[name].append(median)
            label = peer if name == "faster peer" else name
            cells.append(f"{median:.2f}x ({low:.2f}-{high:.2f}) {label}")
        line = f"{network.name:14}{taken * 1e3:7.2f} ms on {plan.backend}  {'; '.join(cells)}"
        print(line, flush=True)
    means = (f"{statistics.geometric_mean(x):.2f}x {name}" for name, x in medians.items())
    print(f"geometric mean  {'; '.join(means)}")


if __name__ == "__main__":
    print_machine()
    words = sys.argv[1:]
    for format in [word for word in words if word in USUAL_MODES] or USUAL_MODES:
        for mode in [word for word in words if word in MODES] or USUAL_MODES[format]:
            report(chosen_networks(words), format, mode)
