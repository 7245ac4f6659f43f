"""From the measured times of some networks to a profile's keys. Pure arithmetic.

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
_FIXED = ("layers", "frames")  # costs that more units do not shorten
_FREE = 1e6  # MACs a cycle, for a kind of layer whose time is all memory traffic


@dataclass(frozen=True)
class Sample:
    layers: Sequence[Layer]
    moved: int  # elements in the inputs and outputs
    shared: float  # seconds on one stream, with the others busy
    alone: float  # seconds on the whole device


def fit(samples: Sequence[Sample], streams: int, clock_mhz: float, width: int) -> dict[str, Any]:
    """`width` is the bytes in an element."""
    work = [_work(sample, width) for sample in samples]
    names = sorted({name for each in work for name in each})
    amounts = np.array([[each[name] for name in names] for each in work], float)
    shared, alone = np.array([(each.shared, each.alone) for each in samples]).T
    costs = _nonnegative(amounts / shared[:, None])
    fixed = amounts @ (costs * np.isin(names, _FIXED))
    # Amdahl's law, solved for the parallel share: alone = serial + parallel / streams.
    saved = (shared - alone).sum() / max((shared - fixed).sum(), 1e-12)
    cost = dict(zip(names, costs.tolist(), strict=True))

    def rate(name: str) -> float:
        return streams / (cost[name] * clock_mhz * 1e6) if cost[name] else _FREE

    rates = {name: rate(name) for name in (*_OWN_RATE, "default")}
    bandwidths = {"memory_gb_per_s": cost["memory"], "link_gb_per_s": cost["link"]}
    return {
        "macs_per_cycle": {"ConvTranspose": rates["Conv"], "Gemm": rates["MatMul"], **rates},
        **{key: streams / each / 1e9 for key, each in bandwidths.items() if each},
        "parallel_share": float(np.clip(saved / (1 - 1 / streams), 0, 1)) if streams > 1 else 1,
        "layer_overhead_us": cost["layers"] * 1e6,
        "frame_overhead_ms": cost["frames"] * 1e3,
        "fused": FUSED,
    }


def _work(sample: Sample, width: int) -> Counter[str]:
    work = Counter(frames=1, link=sample.moved * width)
    for layer in sample.layers:
        if layer.op not in VIEWS and layer.op not in FUSED:
            kind = layer.variant if layer.variant in _OWN_RATE else "default"
            work.update({kind: layer.macs, "memory": layer.elements * width, "layers": 1})
    return work


def _nonnegative(rows: Array) -> Array:
    """The x that brings each row's product nearest to 1, leaving out what would go negative."""
    scale = np.maximum(np.linalg.norm(rows, axis=0), 1e-30)
    kept, x = np.ones(len(scale), bool), np.zeros(len(scale))
    while True:
        x[kept] = np.linalg.lstsq((rows / scale)[:, kept], np.ones(len(rows)))[0]
        if x.min() >= 0:
            return np.asarray(x / scale)
        kept[x.argmin()], x[x.argmin()] = False, 0
