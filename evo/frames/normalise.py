"""Converting resized pixels to the values, type and layout that a model takes."""

import cv2
import numpy as np

from evo._util.options import to_give
from evo._util.tensors import Array, TensorSpec
from evo.errors import ConfigError, warn
from evo.frames.recipe import PerChannel, Preprocess


class Normaliser:
    """Applies a recipe's scale, mean and std to 8-bit pixels, and lays them out for the input."""

    def __init__(self, recipe: Preprocess, spec: TensorSpec, channels: int, layout: str) -> None:
        scale = per_channel_array(
            "scale", recipe.scale, 1 / 255 if spec.dtype.kind == "f" else 1, channels
        )
        mean = per_channel_array("mean", recipe.mean, 0, channels)
        std = per_channel_array("std", recipe.std, 1, channels)
        if mean.max() > 2 and np.allclose(scale, 1 / 255):  # EfficientNet's may reach 2
            warn(
                f"A mean of {mean.max():g} is above 1, but pixels are scaled to 0-1 first. "
                f"If the mean is on the 0-255 scale, set {to_give('scale', 1)}."
            )
        self._lookup_table = _cast_to_input_type(
            spec, (np.arange(256).reshape(-1, 1, 1) * scale - mean) / std
        )
        self._planar = layout == "NCHW"
        # On planes of float32, arithmetic takes half the time of a look-up table.
        self._uses_arithmetic = self._planar and spec.dtype == np.float32
        gain = (scale / std).astype(np.float32).reshape(-1, 1, 1)
        offset = (-mean / std).astype(np.float32).reshape(-1, 1, 1)
        self.gain_and_offset = tuple(gain.ravel().tolist()), tuple(offset.ravel().tolist())
        self._gain = gain if (gain != 1).any() else None
        self._offset = offset if offset.any() else None

    def __call__(self, pixels: Array, swap_channels: bool) -> Array:
        """Return a new tensor without a batch axis. Only NCHW may use `swap_channels`."""
        height, width = pixels.shape[:2]
        channels = self._lookup_table.shape[2]
        if not self._uses_arithmetic:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if swap_channels else pixels
            values = cv2.LUT(pixels, self._lookup_table).reshape(height, width, channels)
            return np.ascontiguousarray(values.transpose(2, 0, 1)) if self._planar else values
        planes = np.empty((channels, height, width), np.uint8)
        cv2.split(pixels, list(planes[::-1] if swap_channels else planes))
        tensor = planes.astype(np.float32)
        if self._gain is not None:
            tensor *= self._gain
        if self._offset is not None:
            tensor += self._offset
        return tensor


def per_channel_array(name: str, value: PerChannel | None, default: float, channels: int) -> Array:
    """Return a recipe's field, or its default, as an array with one number per channel."""
    if np.size(value or 0) > channels:
        raise ConfigError(f"{name} has three values, but a gray input has one channel.")
    return np.broadcast_to(default if value is None else value, channels)


def _cast_to_input_type(spec: TensorSpec, values: Array) -> Array:
    """Cast values to the input's type, or raise ConfigError if that type cannot hold them."""
    floating = spec.dtype.kind == "f"
    limits = np.finfo(spec.dtype) if floating else np.iinfo(spec.dtype)
    whole = floating or np.allclose(values, values.round())
    if not (whole and float(limits.min) <= values.min() and values.max() <= float(limits.max)):
        raise ConfigError(
            f"The recipe gives values from {values.min():.4g} to {values.max():.4g}, which the "
            f"input {spec} cannot hold. For raw pixels, set {to_give('scale', 1)}, "
            f"{to_give('mean', 0)} and {to_give('std', 1)}."
        )
    return np.asarray(values if floating else values.round(), spec.dtype)
