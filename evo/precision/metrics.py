"""Error metrics between a tested tensor x and its reference y, over any number of frames."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from evo._util.tensors import Array
from evo.errors import FrameError

_EPSILON = float(np.finfo(np.float32).eps)


class Difference:
    """Accumulates the error between tested and reference tensors.

    Elements that are NaN or infinite are counted apart, and left out of the metrics.
    """

    def __init__(self, threshold: float = 0.01, relative: bool = False) -> None:
        self._threshold = threshold
        self._relative = relative
        self._sums = defaultdict[str, float](float)
        self._max_error = self._max_relative_error = 0.0
        self._variances = _RunningVariance(), _RunningVariance()
        self.elements = 0
        self.mismatched = 0  # NaN or infinite on one side alone

    @property
    def measure(self) -> str:
        """The name of the `within` measure, for reports."""
        suffix = ", relative" if self._relative else ""
        return f"elements within {self._threshold:g}{suffix}"

    def empty_copy(self) -> "Difference":
        """Return a new accumulator with the same threshold."""
        return Difference(self._threshold, self._relative)

    def add(self, tested: Array, reference: Array) -> None:
        """Add one frame's pair of tensors."""
        x, y = self.add_distance(tested, reference)
        if not x.size:
            return
        error = np.abs(x - y)
        ratio = np.divide(error, np.abs(y), out=np.zeros_like(y), where=y != 0)
        p, q = _distribution(x), _distribution(y)
        terms = {
            "xy": x @ y,
            "xx": x @ x,
            "error": error.sum(),
            "ratio": ratio.sum(),
            "divergence": p @ np.log(p / q),
            "frames": 1,
        }
        for name, value in terms.items():
            self._sums[name] += float(value)
        self._max_error = max(self._max_error, float(error.max()))
        self._max_relative_error = max(self._max_relative_error, float(ratio.max()))
        for variance, values in zip(self._variances, (x, y), strict=True):
            variance.add(values)

    def add_distance(self, tested: Array, reference: Array) -> tuple[Array, Array]:
        """Add a pair to `distance`, `within` and `is_valid` alone. Return its finite values."""
        x, y = _flatten(tested, reference)
        self.elements += x.size
        finite = np.isfinite(x) & np.isfinite(y)
        if not finite.all():
            alike = int(((x == y) | (np.isnan(x) & np.isnan(y)))[~finite].sum())
            self.mismatched += int((~finite).sum()) - alike
            self._sums["within"] += alike
            x, y = x[finite], y[finite]
        error = np.abs(x - y)
        allowed = self._threshold * np.abs(y) if self._relative else self._threshold
        self._sums["finite"] += x.size
        self._sums["within"] += int(np.count_nonzero(error <= allowed))
        for name, values in ("squared", error), ("yy", y):
            self._sums[name] += float(np.square(values).sum())
        return x, y

    @property
    def is_valid(self) -> bool:
        """Whether there was something finite to compare, and no mismatch."""
        return bool(self._sums["finite"]) and not self.mismatched

    @property
    def within(self) -> float:
        """The share of elements whose difference is within the threshold."""
        return self._sums["within"] / self.elements if self.elements else 1.0

    @property
    def distance(self) -> float:
        """The relative Euclidean distance, |x - y| / |y|."""
        error, norm = self._sums["squared"], self._sums["yy"]
        if norm:
            return math.sqrt(error / norm)
        return math.inf if error else 0.0

    def metrics(self) -> dict[str, Any]:
        """Return each metric over all frames as one array, but the divergence as a mean."""
        sums, count = self._sums, self._variances[0].count or 1
        norms = math.sqrt(sums["xx"]) * math.sqrt(sums["yy"])
        return {
            "CosineSimilarity": sums["xy"] / norms if norms else float(not sums["squared"]),
            "MaxAbsoluteError": self._max_error,
            "MeanAbsoluteError": sums["error"] / count,
            "RootMeanSquareError": math.sqrt(sums["squared"] / count),
            "AccumulatedRelativeError": float(sums["ratio"]),
            "MaxRelativeError": self._max_relative_error,
            "MeanRelativeError": sums["ratio"] / count,
            "RelativeEuclideanDistance": self.distance,
            "KullbackLeiblerDivergence": sums["divergence"] / (sums["frames"] or 1),
            "StandardDeviation": {
                side: {"mean": variance.mean, "std": math.sqrt(variance.squares / count)}
                for side, variance in zip(("tested", "reference"), self._variances, strict=True)
            },
            "ShareWithinThreshold": self.within,
        }


class _RunningVariance:
    """A running mean and variance, by Chan's update, which stays accurate beside a large mean."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, 0.0, 0.0

    def add(self, values: Array) -> None:
        shift = float(values.mean()) - self.mean
        total = self.count + values.size
        self.squares += (float(values.var()) + shift * shift * self.count / total) * values.size
        self.mean += shift * values.size / total
        self.count = total


def comparable(tested: Array, reference: Array) -> bool:
    """Return whether two arrays can be compared element by element.

    Equal sizes are not enough: flattening a (3, 4) and a (4, 3) would pair the wrong elements.
    """
    shapes = np.squeeze(tested).shape, np.squeeze(reference).shape
    one_is_flat = min(map(len, shapes)) <= 1
    return shapes[0] == shapes[1] or (one_is_flat and np.size(tested) == np.size(reference))


def _flatten(tested: Array, reference: Array) -> tuple[Array, Array]:
    if not comparable(tested, reference):
        raise FrameError(f"Cannot compare shape {np.shape(tested)} with {np.shape(reference)}.")
    for array in tested, reference:
        dtype = np.asarray(array).dtype
        if dtype.kind not in "biuf":
            raise FrameError(f"Only real numbers can be compared, not {dtype}.")
    return np.asarray(tested, np.float64).ravel(), np.asarray(reference, np.float64).ravel()


def _distribution(values: Array) -> Array:
    """Rescale values to be positive and sum to 1, for the Kullback-Leibler divergence."""
    scaled = np.maximum((values - values.min()) / (np.ptp(values) or 1), _EPSILON)
    return np.asarray(scaled / scaled.sum())
