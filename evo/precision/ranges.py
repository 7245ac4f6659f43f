"""Calibration: gathers the range of each tensor's values, frame by frame, in constant memory."""

import math
from collections.abc import Callable, Collection, Iterable

import cv2
import numpy as np

from evo._util.tensors import Array

Range = tuple[float, float]
_MAX_CORRELATED_CHANNELS = 1024
_CORRELATED_PIXELS = 512
_BINS = 2048
_PERCENTILE = 0.99999


class Observer:
    """Statistics of one tensor. A first pass finds its range, and a second fills a histogram."""

    def __init__(self) -> None:
        self.low = self.high = 0.0  # zero has to be exact, for padding, so it is always in range
        self.finite = True
        self._counts = np.zeros(_BINS)
        self._means: Array | None = None
        self._frames = 0
        self.moments: Array | None = None  # summed products of each two channels of an image

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def channel_means(self) -> Array | None:
        """The mean of each channel (axis 1), or None if the number of channels varies."""
        return None if self._means is None else self._means / self._frames

    def update_range(self, tensor: Array) -> None:
        """Widen the range to cover the tensor's finite values, and add its channel means."""
        if not tensor.size:
            return
        low, high = float(tensor.min()), float(tensor.max())
        if not math.isfinite(low + high):
            self.finite = False
            self.update_range(tensor[np.isfinite(tensor)])
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        if tensor.ndim > 1:
            means = tensor.reshape(*tensor.shape[:2], -1).mean(axis=2).mean(axis=0, dtype=float)
            if not self._frames:
                self._means = means
            elif self._means is not None:
                self._means = self._means + means if means.shape == self._means.shape else None
        self._frames += 1

    def update_moments(self, image: Array) -> None:
        """Add an image's channels to `moments`, from evenly spread pixels."""
        if image.ndim == 4 and 0 < image.shape[1] <= _MAX_CORRELATED_CHANNELS and self.finite:
            pixels = image.swapaxes(0, 1).reshape(image.shape[1], -1)
            stride = (pixels.shape[1] // _CORRELATED_PIXELS) | 1  # odd, to visit many columns
            sample = pixels[:, ::stride].astype(float)
            if self.moments is None or len(self.moments) != len(sample):
                self.moments = np.zeros((len(sample), len(sample)))
            self.moments += sample @ sample.T

    def update_histogram(self, tensor: Array) -> None:
        """Add the tensor's magnitudes to the histogram. The range must be final by now."""
        if self.peak and tensor.size:
            # Zeros are always exact, and after a ReLU there are enough to drown out the rest.
            span = [self.peak * 1e-9, self.peak * (1 + 1e-6)]
            values = np.abs(tensor).reshape(1, -1)
            self._counts += cv2.calcHist([values], [0], None, [_BINS], span).ravel()

    def range(self, method: str) -> Range:
        """Return the range to quantise to, with outliers clipped as `method` says."""
        if method == "minmax" or not self._counts.any():
            return self.low, self.high
        sides = (self.high - self.low) / self.peak
        limit = self.peak * _CLIP_METHODS[method](self._counts, round(255 / sides)) / _BINS
        return max(self.low, -limit), min(self.high, limit)


def _bins_by_percentile(counts: Array, levels: int) -> int:
    """Return the number of bins that hold all but the rarest values."""
    return int(np.searchsorted(counts.cumsum(), _PERCENTILE * counts.sum())) + 1


def _bins_by_divergence(counts: Array, levels: int) -> int:
    """Return the number of bins that lose least information when squeezed into `levels`."""

    def divergence(bins: int) -> float:
        clipped = counts[:bins].copy()
        clipped[-1] += counts[bins:].sum()
        level = np.arange(bins) * levels // bins
        used = clipped > 0
        squeezed = np.bincount(level, counts[:bins]) / np.bincount(level, used).clip(1)
        p, q = clipped[used], squeezed[level[used]].clip(1e-3)
        return float(np.sum(p / p.sum() * np.log(p / p.sum() / (q / q.sum()))))

    # Clipping to one occupied bin would have no divergence at all, so the bulk always stays.
    bulk = int(np.searchsorted(counts.cumsum(), 0.999 * counts.sum())) + 1
    return min(range(_BINS, max(levels, bulk) - 1, -16), key=divergence)


_CLIP_METHODS: dict[str, Callable[[Array, int], int]] = {
    "percentile": _bins_by_percentile,
    "kl": _bins_by_divergence,
}
METHODS = ("minmax", *_CLIP_METHODS)


def observe(
    names: Iterable[str],
    run_frames: Callable[[], Iterable[dict[str, Array]]],
    histograms: bool,
    correlated: Collection[str] = (),
) -> dict[str, Observer]:
    """Return the statistics of each named tensor.

    Each call of `run_frames` yields the tensors of every frame. It is called again for
    `histograms`. Tensors in `correlated` also get their channels' second moments.
    """
    observers = {name: Observer() for name in names}
    for tensors in run_frames():
        for name, observer in observers.items():
            observer.update_range(tensors[name])
            if name in correlated:
                observer.update_moments(tensors[name])
    if histograms:
        for tensors in run_frames():
            for name, observer in observers.items():
                observer.update_histogram(tensors[name])
    return observers
