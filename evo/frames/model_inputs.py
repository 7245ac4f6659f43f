"""Finding a model's image input, and filling the inputs that only describe that image."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from evo._util.options import advice
from evo._util.tensors import Array, TensorSpec
from evo._util.text import listing
from evo.errors import ConfigError
from evo.frames.geometry import Size

_MASK = "pixel_mask"
# Each is told that the picture has the input's size, so that boxes come back in input pixels.
_SIZE_INPUTS: dict[str, Callable[[int, int], tuple[int, ...]]] = {
    "orig_target_sizes": lambda width, height: (width, height),  # RT-DETR, D-FINE
    "target_sizes": lambda width, height: (height, width),  # Hugging Face
    "image_shape": lambda width, height: (height, width),  # Keras YOLOv3
    "im_shape": lambda width, height: (height, width),  # PaddleDetection
    "scale_factor": lambda width, height: (1, 1),  # PaddleDetection
    "im_info": lambda width, height: (height, width, 1),  # Detectron
}
COMPANION_NAMES = (*_SIZE_INPUTS, _MASK)


def find_image_input(inputs: Sequence[TensorSpec]) -> TensorSpec | None:
    """Return the only input that Evo cannot fill from the image's size, if there is just one."""
    others = [spec for spec in inputs if len(inputs) == 1 or spec.name not in COMPANION_NAMES]
    return others[0] if len(others) == 1 else None


def fixed_batch(inputs: Sequence[TensorSpec]) -> int:
    """Return how many pictures the image input insists on, which is 1 if its batch is free."""
    image = find_image_input(inputs)
    shape = (image.shape if image else None) or ()
    return shape[0] if len(shape) == 4 and isinstance(shape[0], int) else 1


def one_row_specs(specs: Sequence[TensorSpec], batch: int) -> list[TensorSpec]:
    """Return the specs with a first axis of `batch` reduced to one row."""
    return [
        replace(spec, shape=(1, *spec.shape[1:])) if spec.shape and spec.shape[0] == batch else spec
        for spec in specs
    ]


def companion_shape(spec: TensorSpec, size: Size, batch: int) -> tuple[int, ...]:
    """Return the shape of a size or mask input, or raise ConfigError if it cannot be one."""
    if spec.name == _MASK:  # a fixed size will do, since every element is 1
        shape = (batch, size[1], size[0])
        declared = spec.shape or shape
        if len(declared) == len(shape):
            pairs = zip(declared, shape, strict=True)
            return tuple(fixed if isinstance(fixed, int) else free for fixed, free in pairs)
    else:
        count = len(_SIZE_INPUTS[spec.name](*size))
        for option in (batch, count), (count,):
            if spec.fits(option):
                return option
    raise ConfigError(
        f"The input {spec} does not have the shape that its name implies, so Evo cannot fill it; "
        f"{pass_tensors()}."
    )


def companion_tensor(spec: TensorSpec, size: Size, batch: int) -> Array:
    """Return the tensor for a size or mask input, given the image input's width and height."""
    values = 1 if spec.name == _MASK else _SIZE_INPUTS[spec.name](*size)
    return np.full(companion_shape(spec, size, batch), values, spec.dtype)


def pass_tensors() -> str:
    """Return the advice for a model that cannot take pictures."""
    in_code = "leave preprocess= out and pass a dict of tensors"
    return advice(in_code, "it can take only tensors", "leave preprocess out, and give it tensors")


def no_image_input(inputs: Sequence[TensorSpec], dtypes: Sequence[str]) -> ConfigError:
    """Return the error for a model whose inputs cannot all be made from a picture."""
    return ConfigError(
        f"Images need a model with one input, of {listing(dtypes)}; this one takes "
        f"{listing(inputs, 'and')}. Evo fills further inputs only if they are named "
        f"{listing(COMPANION_NAMES)}; {pass_tensors()}."
    )


def check_outputs_have_rows(outputs: Sequence[TensorSpec], batch: int) -> None:
    """Raise ConfigError if no output of a fixed batch can have a row for each picture."""
    firsts = [spec.shape[0] if spec.shape else None for spec in outputs]
    if batch > 1 and all(isinstance(first, int) and first != batch for first in firsts):
        raise ConfigError(
            f"The model takes {batch} pictures at once, but {listing(outputs, 'and')} has no "
            f"row for each; {pass_tensors()}."
        )
