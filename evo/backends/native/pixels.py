"""Lets an engine feed resized 8-bit pixels, which one compiled pass turns into the model's input.

That pass scales them, reorders their channels and changes their layout. It runs on the model's own
thread just before the first layer, which then finds its input in the cache.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from evo import cache
from evo._util.tensors import Array, ImageInput
from evo.backends.host_cpu import cpu_identity
from evo.compiler.runtime.executable import Executable
from evo.compiler.runtime.program import Flags

if TYPE_CHECKING:
    from evo.backends.isolation import Progress

_CHANNEL_ORDERS = ("same", "reversed")  # of the channels in memory, against the model's


class PixelConverter:
    """Turns 8-bit pixels into a model's float input."""

    def __init__(self, image: ImageInput) -> None:
        """Compile the pass unless it is cached. Raises DeviceError if that fails."""
        self._batch = image.shape[0] if len(image.shape) == 4 else 1
        one_picture = (1, *image.shape[1:]) if self._batch > 1 else image.shape
        image = image._replace(shape=one_picture, name="", other_shapes=())

        def build(folder: Path) -> None:
            from evo.backends.isolation import run_isolated

            run_isolated("Compiling the preprocessing", _compile, image, folder)

        key = cache.key_of(image, cpu_identity())
        self._lease = cache.Lease()
        folder = cache.private_entry("native", key, build, self._lease)
        self._same, self._reversed = (Executable(folder / order) for order in _CHANNEL_ORDERS)

    def __call__(self, pixels: Array) -> Array:
        """Convert (height, width, channels). A view with reversed channels is not copied."""
        if pixels.strides[2] < 0:
            tensor = self._reversed.run({"pixels": pixels[..., ::-1]}, 1, Flags())["tensor"]
        else:
            tensor = self._same.run({"pixels": pixels}, 1, Flags())["tensor"]
        return tensor.repeat(self._batch, axis=0) if self._batch > 1 else tensor


def _compile(image: ImageInput, folder: Path, progress: "Progress") -> None:
    """Compile the pass for each channel order into `folder`, and check it against numpy."""
    from evo.compiler.assembly import build_program
    from evo.compiler.errors import require
    from evo.compiler.expressions import Load
    from evo.compiler.lowering.graph_builder import GraphBuilder, constant_view, new_view
    from evo.compiler.operations import Graph
    from evo.compiler.target import host_target

    height, width, channels = shape = image.pixel_shape
    # For a channels-last input, a whole row of factors lets vectors run along the row.
    row = (1, 1, channels) if image.is_planar else (1, width, channels)
    gain = np.broadcast_to(np.array(image.gain, np.float32), row)
    offset = np.broadcast_to(np.array(image.offset, np.float32), row)
    sample = np.random.default_rng(0).integers(256, size=shape).astype(np.uint8)
    for order, step in zip(_CHANNEL_ORDERS, (1, -1), strict=True):
        builder = GraphBuilder()
        pixels, tensor = new_view(shape, sample.dtype), new_view(image.shape)
        ordered = builder.slice(pixels, 2, range(channels)[::step])
        if image.is_planar:
            destination = builder.reshape(tensor, (channels, height, width)).transpose((1, 2, 0))
        else:
            destination = builder.reshape(tensor, shape)
        scaled = Load(ordered) * Load(constant_view(gain)) + Load(constant_view(offset))
        builder.assign(destination, scaled)
        graph = Graph({"pixels": pixels.tensor}, {"tensor": tensor.tensor}, builder.operations)
        build_program(graph, host_target(), folder / order)

        found = Executable(folder / order).run({"pixels": sample}, 1, Flags())["tensor"]
        expected = sample[..., ::step] * gain + offset
        expected = expected.transpose(2, 0, 1) if image.is_planar else expected
        error = abs(found.ravel() - expected.ravel()).max()
        require(error <= 1e-6 * abs(expected).max(), "the pass failed its check")
