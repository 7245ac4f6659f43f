"""How far a tested tensor x is from its reference y, summed over any number of frames."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from evo._util.tensors import Array
from evo.errors import FrameError

_EPSILON = float(np.finfo(np.float32).eps)


class Difference:
    """Elements that are NaN or infinite are counted apart, and left out of the metrics."""

    def __init__(self, threshold: float = 0.01, relative: bool = False) -> None:
        self._threshold = threshold
        self._relative = relative
        self._sums = defaultdict[str, float](float)
        self._largest = self._largest_ratio = 0.0
        self._moments = _Moments(), _Moments()
        self.elements = 0
        self.mismatched = 0  # NaN or infinite on one side alone

    @property
    def measure(self) -> str:
        return f"elements within {self._threshold:g}{', relative' * self._relative}"

    def fresh(self) -> "Difference":
        """An empty one with the same threshold."""
        return Difference(self._threshold, self._relative)

    def add(self, tested: Array, reference: Array) -> None:
        x, y = _flattened(tested, reference)
        self.elements += x.size
        finite = np.isfinite(x) & np.isfinite(y)
        if not finite.all():
            alike = int(((x == y) | (np.isnan(x) & np.isnan(y)))[~finite].sum())
            self.mismatched += int((~finite).sum()) - alike
            self._sums["within"] += alike
            x, y = x[finite], y[finite]
        if not x.size:
            return
        error = np.abs(x - y)
        ratio = np.divide(error, np.abs(y), out=np.zeros_like(y), where=y != 0)
        allowed = self._threshold * np.abs(y) if self._relative else self._threshold
        p, q = _distribution(x), _distribution(y)
        for name, value in {
            "xy": x @ y,
            "xx": x @ x,
            "yy": y @ y,
            "error": error.sum(),
            "squared": error @ error,
            "ratio": ratio.sum(),
            "within": np.count_nonzero(error <= allowed),
            "divergence": p @ np.log(p / q),
            "frames": 1,
        }.items():
            self._sums[name] += float(value)
        self._largest = max(self._largest, float(error.max()))
        self._largest_ratio = max(self._largest_ratio, float(ratio.max()))
        for moments, values in zip(self._moments, (x, y), strict=True):
            moments.add(values)

    @property
    def sound(self) -> bool:
        """Whether there was something finite to compare, and no mismatch."""
        return bool(self._moments[0].count) and not self.mismatched

    @property
    def within(self) -> float:
        """The share of elements whose difference is within the threshold."""
        return self._sums["within"] / self.elements if self.elements else 1.0

    @property
    def distance(self) -> float:
        error, norm = self._sums["squared"], self._sums["yy"]
        return math.sqrt(error / norm) if norm else math.inf if error else 0.0

    def metrics(self) -> dict[str, Any]:
        """As if all frames were one array, except the divergence, which is their mean."""
        sums, count = self._sums, self._moments[0].count or 1
        norms = math.sqrt(sums["xx"]) * math.sqrt(sums["yy"])
        return {
            "CosineSimilarity": sums["xy"] / norms if norms else float(not sums["squared"]),
            "MaxAbsoluteError": self._largest,
            "MeanAbsoluteError": sums["error"] / count,
            "RootMeanSquareError": math.sqrt(sums["squared"] / count),
            "AccumulatedRelativeError": float(sums["ratio"]),
            "MaxRelativeError": self._largest_ratio,
            "MeanRelativeError": sums["ratio"] / count,
            "RelativeEuclideanDistance": self.distance,
            "KullbackLeiblerDivergence": sums["divergence"] / (sums["frames"] or 1),
            "StandardDeviation": {
                side: {"mean": each.mean, "std": math.sqrt(each.squares / count)}
                for side, each in zip(("tested", "reference"), self._moments, strict=True)
            },
            "ShareWithinThreshold": self.within,
        }


class _Moments:
    """Chan's update, which keeps a small deviation exact beside a large mean."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, 0.0, 0.0

    def add(self, values: Array) -> None:
        shift, total = float(values.mean()) - self.mean, self.count + values.size
        self.squares += (float(values.var()) + shift * shift * self.count / total) * values.size
        self.mean += shift * values.size / total
        self.count = total


def comparable(tested: Array, reference: Array) -> bool:
    """Flattening a (3, 4) and a (4, 3) would pair the wrong elements."""
    shapes = [tuple(size for size in np.shape(each) if size != 1) for each in (tested, reference)]
    flat = min(map(len, shapes)) <= 1
    return shapes[0] == shapes[1] or (flat and np.size(tested) == np.size(reference))


def _flattened(tested: Array, reference: Array) -> tuple[Array, Array]:
    if not comparable(tested, reference):
        raise FrameError(f"Cannot compare shape {np.shape(tested)} with {np.shape(reference)}.")
    for each in tested, reference:
        if (dtype := np.asarray(each).dtype).kind not in "biuf":
            raise FrameError(f"Only real numbers can be compared, not {dtype}.")
    return np.asarray(tested, np.float64).ravel(), np.asarray(reference, np.float64).ravel()


def _distribution(values: Array) -> Array:
    scaled = np.maximum((values - values.min()) / (np.ptp(values) or 1), _EPSILON)
    return np.asarray(scaled / scaled.sum())
