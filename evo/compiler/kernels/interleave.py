"""Packs an image of a few channels into pixels of 32 bits, for a narrow convolution."""

from evo.compiler.codegen.arrays import merge_axes
from evo.compiler.codegen.indices import Lanes
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.codegen.vectors import concatenate
from evo.compiler.errors import require
from evo.compiler.operations import CHANNELS, Interleave


def emit(kernel: Kernel, operation: Interleave) -> None:
    source, destination = kernel.bind(operation.inputs[0]), kernel.bind(operation.output)
    batch, per_pixel, height, width = operation.output.shape
    require(merge_axes([destination], 3, CHANNELS), "a packed image is not contiguous")
    for image, y in kernel.parallel(batch, height):
        for xs in kernel.blocks(width, kernel.target.lanes):
            planes = [source[image, channel, y, xs] for channel in range(source.shape[CHANNELS])]
            planes += [kernel.number(0)] * (per_pixel - len(planes))
            # Narrowing comes first, so that there are fewer bytes to shuffle.
            narrow = concatenate([destination.encode(x.resized(xs.width)) for x in planes])
            order = (plane * xs.width + x for x in range(xs.width) for plane in range(per_pixel))
            run = Lanes(xs.start * per_pixel, xs.count * per_pixel)
            destination.store_raw((image, run, y, 0), narrow.pick(order).value)
