"""Networks that are built on attention, on one thread, against onnxruntime and OpenVINO.

EVO_BENCH_MODELS=FOLDER python -m benchmarks.attention [NETWORK ...] [FP32 | BF16 | I8 ...]
EVO_BENCH_MODELS=FOLDER python -m benchmarks.attention [NETWORK ...] accuracy

The folder has NAME/model.onnx for each of ATTENTION_NETWORKS in networks.py, exported from
transformers by optimum or torch. EVO_BENCH_FILES names a folder in which to keep the peers' files.

Each ratio is over the fastest peer of its row. For I8, which Evo runs with no calibration, those
are both runtimes on a dynamically quantised file, and OpenVINO on Evo's own file. The row after it
has both runtimes on a file with fixed ranges, which only calibration would make accurate.

`accuracy` compares I8 with FP32 on the photos in EVO_TEST_DATA, prepared as each export says.
"""

import contextlib
import csv
import functools
import statistics
import sys
from collections import defaultdict
from dataclasses import replace

import evo  # first, to turn telemetry off

# isort: split
import numpy as np

from benchmarks.kernels import evo_side, onnxruntime_side, openvino_side
from benchmarks.networks import attention_networks
from benchmarks.pairs import print_machine, seconds, settle
from benchmarks.work import data

FORMATS = "FP32", "BF16", "I8"
IN_8_BITS = "dinov2-small", "vit-base", "swin-tiny"
ROUNDS, SAMPLE_SECONDS = 9, 0.1


def rows_of(stack, network, formats):
    """Open all sides. Return each row's own side, and its peers by name. Rows share sides."""

    @functools.cache
    def ours(format, network=network):
        side, plan = evo_side(stack, network, format, "single")
        print(f"{network.name}, {format}: {plan.backend}, {plan.precision}", file=sys.stderr)
        return side

    @functools.cache
    def onnxruntime(form):
        return onnxruntime_side(stack, network.for_peers(form), "single")

    @functools.cache
    def openvino(form, default_precision=True):  # which is BF16 for float layers, where it can
        return openvino_side(network.for_peers(form), "single", default_precision)

    def both(form):
        return {"onnxruntime": onnxruntime(form), "OpenVINO": openvino(form)}

    rows = {}
    if "FP32" in formats:
        peers = {"onnxruntime": onnxruntime("FP32"), "OpenVINO": openvino("FP32", False)}
        rows["FP32"] = ours("FP32"), peers
    if "BF16" in formats:
        rows["BF16"] = ours("BF16"), both("FP32")
    if "I8" in formats and network.name in IN_8_BITS:
        rows["I8"] = ours("I8"), both("dynamic") | {"OpenVINO, Evo's file": openvino("I8")}
        rows["I8, against calibrated peers"] = ours("I8"), both("static")
    if "I8" in formats and network.name == IN_8_BITS[0]:
        dynamic = ours("I8", replace(network, path=network.dynamic_path))
        rows["A dynamically quantised file"] = dynamic, both("dynamic")
        rows["That file, against onnxruntime"] = dynamic, {"onnxruntime": onnxruntime("dynamic")}
    return rows


def measure(network, formats):
    """Give each row's name, Evo's seconds a frame, its fastest peer, and each round's ratio."""
    random = np.random.default_rng(0)
    feed = {name: random.random(shape, np.float32) for name, shape in network.shapes.items()}
    with contextlib.ExitStack() as stack:
        rows = rows_of(stack, network, formats)
        sides = list({x: None for ours, peers in rows.values() for x in (ours, *peers.values())})
        for side in sides:
            side([feed])
        counts = {x: max(round(SAMPLE_SECONDS / seconds(lambda x=x: x([feed]))), 1) for x in sides}
        times = defaultdict(list)
        for number in range(ROUNDS):
            for side in reversed(sides) if number % 2 else sides:
                settle()
                times[side].append(seconds(lambda x=side: x([feed] * counts[x])) / counts[side])
    for row, (ours, peers) in rows.items():
        ratios = {name: np.divide(times[peer], times[ours]) for name, peer in peers.items()}
        fastest = min(ratios, key=lambda name: np.median(ratios[name]))
        yield row, statistics.median(times[ours]), fastest, ratios[fastest]


def report(networks, formats):
    lines, medians = defaultdict(list), defaultdict(list)
    for network in networks:
        for row, taken, peer, ratios in measure(network, formats):
            low, median, high = np.percentile(ratios, [25, 50, 75])
            medians[row].append(median)
            ratio = f"{median:.2f}x ({low:.2f}-{high:.2f}) {peer}"
            lines[row].append(f"{network.name:24}{taken * 1e3:8.1f} ms  {ratio}")
    for row, values in medians.items():
        mean = f"geometric mean {statistics.geometric_mean(values):.2f}x"
        print(f"\n{row}", *lines[row], mean, sep="\n")


def report_accuracy(network):
    with (data() / "photos.csv").open() as file:
        labels = {data() / "photos" / x["file"]: int(x["label"]) for x in csv.DictReader(file)}
    outputs = []
    for format in "FP32", "I8":
        with evo.Engine(network.reference, f"{format}:CPU", backend="native") as engine:
            name = engine.outputs[0].name
            outputs.append(np.stack([x.outputs[name].ravel() for x in engine.map([*labels])]))
    exact, narrow = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in outputs)
    cosines = (exact * narrow).sum(axis=1, dtype=float)
    line = f"{network.name:14}cosine {cosines.mean():.4f}, lowest {cosines.min():.4f}"
    if name == "logits":
        right = [(x.argmax(axis=1) == list(labels.values())).sum() for x in outputs]
        line += f"; of {len(labels)} photos, {right[0]} right in FP32 and {right[1]} in I8"
    print(line, flush=True)


if __name__ == "__main__":
    print_machine()
    words = sys.argv[1:]
    present = attention_networks()
    networks = [network for network in present if network.name in words] or present
    if not networks:
        print("No attention network is measured. Set EVO_BENCH_MODELS to the folder of exports.")
    elif "accuracy" in words:
        for network in networks:
            if network.name in IN_8_BITS:
                report_accuracy(network)
    else:
        report(networks, [word for word in words if word in FORMATS] or FORMATS)
