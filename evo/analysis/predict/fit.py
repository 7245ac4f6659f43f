"""Fits a device profile to the measured times of some networks.

A frame's modelled time is linear in each rate's reciprocal and in each overhead, so this is least
squares on relative errors, with no cost allowed below zero.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evo._util.tensors import Array
from evo.graph.layers import VIEWS, Layer

FUSED = ("BatchNormalization", "Clip", "LeakyRelu", "Relu")
"""Every real backend folds these into the convolution before them."""

_OWN_RATE = ("Conv", "Conv1x1", "ConvDepthwise", "ConvThin", "ConvWide", "MatMul", "MaxPool")
_SERIAL_COSTS = ("layers", "frames")  # costs that more units do not shorten
_UNLIMITED_RATE = 1e6  # MACs a cycle, for a kind of layer whose time is all memory traffic


@dataclass(frozen=True)
class Sample:
    """One network's layers, and its measured times."""

    layers: Sequence[Layer]
    moved: int  # elements in the inputs and outputs
    shared: float  # seconds on one stream, with the others busy
    alone: float  # seconds on the whole device


def fit(samples: Sequence[Sample], streams: int, clock_mhz: float, width: int) -> dict[str, Any]:
    """Return the profile keys that best explain the samples. `width` is an element's bytes."""
    work = [_count_work(sample, width) for sample in samples]
    names = sorted({name for counts in work for name in counts})
    amounts = np.array([[counts[name] for name in names] for counts in work], float)
    shared, alone = np.array([(sample.shared, sample.alone) for sample in samples]).T
    costs = _nonnegative_least_squares(amounts / shared[:, None])
    fixed = amounts @ (costs * np.isin(names, _SERIAL_COSTS))
    # Amdahl's law, solved for the parallel share: alone = serial + parallel / streams.
    saved = (shared - alone).sum() / max((shared - fixed).sum(), 1e-12)
    cost = dict(zip(names, costs.tolist(), strict=True))

    def rate(name: str) -> float:
        return streams / (cost[name] * clock_mhz * 1e6) if cost[name] else _UNLIMITED_RATE

    rates = {name: rate(name) for name in (*_OWN_RATE, "default")}
    seconds_per_byte = {"memory_gb_per_s": cost["memory"], "link_gb_per_s": cost["link"]}
    return {
        "macs_per_cycle": {"ConvTranspose": rates["Conv"], "Gemm": rates["MatMul"], **rates},
        **{key: streams / per_byte / 1e9 for key, per_byte in seconds_per_byte.items() if per_byte},
        "parallel_share": float(np.clip(saved / (1 - 1 / streams), 0, 1)) if streams > 1 else 1,
        "layer_overhead_us": cost["layers"] * 1e6,
        "frame_overhead_ms": cost["frames"] * 1e3,
        "fused": FUSED,
    }


def _count_work(sample: Sample, width: int) -> Counter[str]:
    """Count a network's MACs by kind of layer, its bytes moved, and its layers."""
    work = Counter(frames=1, link=sample.moved * width)
    for layer in sample.layers:
        if layer.op not in VIEWS and layer.op not in FUSED:
            kind = layer.variant if layer.variant in _OWN_RATE else "default"
            work.update({kind: layer.macs, "memory": layer.elements * width, "layers": 1})
    return work


def _nonnegative_least_squares(rows: Array) -> Array:
    """Solve `rows @ x = 1` by least squares, dropping the terms that would go negative."""
    scale = np.maximum(np.linalg.norm(rows, axis=0), 1e-30)
    kept = np.ones(len(scale), bool)
    x = np.zeros(len(scale))
    while True:
        x[kept] = np.linalg.lstsq((rows / scale)[:, kept], np.ones(len(rows)))[0]
        if x.min() >= 0:
            return np.asarray(x / scale)
        most_negative = x.argmin()
        kept[most_negative] = False
        x[most_negative] = 0
