"""From pixels of the right size to the values and the layout that a model takes."""

import cv2
import numpy as np

from evo._util.tensors import Array, TensorSpec
from evo.errors import ConfigError, warn
from evo.frames.recipe import PerChannel, Preprocess


class Normaliser:
    def __init__(self, recipe: Preprocess, spec: TensorSpec, channels: int, layout: str) -> None:
        scale = by_channel(
            "scale", recipe.scale, 1 / 255 if spec.dtype.kind == "f" else 1, channels
        )
        mean = by_channel("mean", recipe.mean, 0, channels)
        std = by_channel("std", recipe.std, 1, channels)
        if mean.max() > 1 and np.allclose(scale, 1 / 255):
            warn(
                f"mean={recipe.mean} is above 1, but pixels are scaled to 0-1 first. "
                "If the mean is on the 0-255 scale, set scale=1."
            )
        self._table = _held(spec, (np.arange(256).reshape(-1, 1, 1) * scale - mean) / std)
        self._planar = layout == "NCHW"
        # On planes of float32, arithmetic takes half the time of a look-up table.
        self._computed = self._planar and spec.dtype == np.float32
        gain, offset = (x.astype(np.float32).reshape(-1, 1, 1) for x in (scale / std, -mean / std))
        self.factors = tuple(gain.ravel().tolist()), tuple(offset.ravel().tolist())
        self._gain = gain if (gain != 1).any() else None
        self._offset = offset if offset.any() else None

    def __call__(self, pixels: Array, swap: bool) -> Array:
        """A new tensor with no batch axis. `swap` reverses the channels, for NCHW alone."""
        height, width, channels = *pixels.shape[:2], self._table.shape[2]
        if not self._computed:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if swap else pixels
            values = cv2.LUT(pixels, self._table).reshape(height, width, channels)
            return np.ascontiguousarray(values.transpose(2, 0, 1)) if self._planar else values
        planes = np.empty((channels, height, width), np.uint8)
        cv2.split(pixels, list(planes[::-1] if swap else planes))
        tensor = planes.astype(np.float32)
        if self._gain is not None:
            tensor *= self._gain
        if self._offset is not None:
            tensor += self._offset
        return tensor


def by_channel(name: str, value: PerChannel | None, default: float, channels: int) -> Array:
    if np.size(value or 0) > channels:
        raise ConfigError(f"{name} has three values, but a gray input has one channel.")
    return np.broadcast_to(default if value is None else value, channels)


def _held(spec: TensorSpec, values: Array) -> Array:
    """The values in the input's own type, which must hold them."""
    floating = spec.dtype.kind == "f"
    limits = np.finfo(spec.dtype) if floating else np.iinfo(spec.dtype)
    whole = floating or np.allclose(values, values.round())
    if not (whole and float(limits.min) <= values.min() and values.max() <= float(limits.max)):
        raise ConfigError(
            f"The recipe gives values from {values.min():.4g} to {values.max():.4g}, which the "
            f"input {spec} cannot hold. For raw pixels, set scale=1, mean=0 and std=1."
        )
    return np.asarray(values if floating else values.round(), spec.dtype)
