"""Fitting a built-in decoder to a model, and naming the right decoder when it does not fit."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence

from evo._util.tensors import Tensors, TensorSpec
from evo._util.text import listing
from evo.errors import ConfigError, FrameError
from evo.frames.geometry import Size
from evo.frames.recipe import Preprocess
from evo.tasks.decoders import DECODERS
from evo.tasks.decoders.base import (
    Candidates,
    Layout,
    Signature,
    WrongOutputsError,
    has_mask_prototypes,
)
from evo.tasks.outputs import specs_of
from evo.tasks.task import ModelInfo

_OTHER_TASKS = {"segment": "evo.Segment", "pose": "evo.Pose", "classify": "evo.Classify"}


def check_task(name: str, metadata: Mapping[str, str]) -> None:
    """Raise ConfigError if Ultralytics' metadata says that the model is not a plain detector."""
    task = metadata.get("task", "detect")
    # Other exporters may use the same key for words of their own.
    if task in _OTHER_TASKS or (task != "detect" and DECODERS[name] is DECODERS["yolov8"]):
        advice = f" Use {_OTHER_TASKS[task]} (--task {task})." if task in _OTHER_TASKS else ""
        raise ConfigError(f"This model's task is {task!r}; Detect reads only boxes.{advice}")


def signature_of(model: ModelInfo, label_count: int | None) -> Signature:
    """Return what a model declares of its outputs and its input's size."""
    outputs = tuple((spec.name, spec.shape or ()) for spec in model.outputs)
    _, height, width = _image_shape(model.inputs)
    size = (width, height) if isinstance(width, int) and isinstance(height, int) else None
    return Signature(outputs, size, label_count)


def declared_layout(name: str, model: ModelInfo, label_count: int | None) -> Layout | None:
    """Return the layout of a model's outputs, or None if only running it will show their shapes.

    Raise ConfigError if the decoder does not fit.
    """
    signature = signature_of(model, label_count)
    layout = _find_layout(name, signature)
    if layout is None and all(spec.shape is not None for spec in model.outputs):
        raise ConfigError(_shape_mismatch(name, model.outputs) + suggest_decoder(name, signature))
    if layout and layout.needs_labels:
        raise ConfigError(layout.needs_labels)
    return layout


def decode(
    name: str, outputs: Tensors, size: Size, threshold: float, label_count: int | None
) -> Candidates:
    """Return one frame's boxes that pass the threshold, or raise FrameError."""
    shapes = tuple([(output, tensor.shape) for output, tensor in outputs.items()])
    signature = Signature(shapes, size, label_count)
    layout = _find_layout(name, signature)
    if layout is None or len(outputs[layout.names[0]]) != 1:
        advice = " Give it one frame at a time."
        if layout is None:
            advice = suggest_decoder(name, signature, outputs)
        raise FrameError(_shape_mismatch(name, specs_of(outputs)) + advice)
    if layout.needs_labels:
        raise FrameError(layout.needs_labels)
    try:
        return layout.decode([outputs[output] for output in layout.names], size, threshold)
    except WrongOutputsError as error:
        advice = suggest_decoder(name, signature, outputs)
        raise FrameError(f"The {name} decoder does not fit this model: {error}.{advice}") from None


def suggest_decoder(name: str, model: Signature, outputs: Tensors | None = None) -> str:
    """Return a sentence that names the other decoders that fit, or "" if none does.

    They are judged by the shapes, and by the values too if `outputs` is given.
    """
    if has_mask_prototypes(model):
        return " It seems to give masks too, so try evo.Segment (--task segment)."
    fitting: dict[str, Layout] = {}
    tried = [DECODERS[name]]
    for other, decoder in DECODERS.items():
        layout = None if decoder in tried else _find_layout(other, model)
        tried.append(decoder)
        if layout is None:
            continue
        with contextlib.suppress(FrameError):
            if outputs and model.input_size:
                tensors = [outputs[output] for output in layout.names]
                layout.decode(tensors, model.input_size, decoder.score)
            fitting[other] = layout
    counts = None, model.label_count
    same_count = [other for other, layout in fitting.items() if layout.class_count in counts]
    best = same_count if model.label_count and same_count else list(fitting)
    return f" Try the decoder {listing(map(repr, best))}." if best else ""


def adapt_recipe(
    recipe: Preprocess | None, model: ModelInfo, dynamic_size: Preprocess | None = None
) -> Preprocess | None:
    """Return a family's recipe with the size and the number of channels that this model takes."""
    if recipe is None:
        return None
    channels, height, width = _image_shape(model.inputs)
    if channels == 1:
        recipe = dataclasses.replace(recipe, color="gray")
    exported_size = _exported_size(model.metadata)
    if exported_size or isinstance(height, int) or isinstance(width, int):
        return recipe | exported_size
    return recipe | dynamic_size


@functools.lru_cache(maxsize=256)
def _find_layout(name: str, model: Signature) -> Layout | None:
    return DECODERS[name].find_layout(model)


def _shape_mismatch(name: str, outputs: Sequence[TensorSpec]) -> str:
    return (
        f"The {name} decoder expects {DECODERS[name].expected_outputs}; this model gives "
        f"{listing(outputs, 'and')}."
    )


def _image_shape(inputs: Sequence[TensorSpec]) -> tuple[int | str | None, ...]:
    """Return the channels, height and width of the first input with four dimensions."""
    for spec in inputs:
        if spec.shape and len(spec.shape) == 4:
            _, first, second, third = spec.shape
            is_channels_last = first not in (1, 3) and third in (1, 3)
            return (third, first, second) if is_channels_last else (first, second, third)
    return None, None, None


def _exported_size(metadata: Mapping[str, str]) -> Preprocess | None:
    """Return the input size in Ultralytics' metadata, which a dynamic shape does not show."""
    try:
        height, width = json.loads(metadata["imgsz"])
        return Preprocess(width=width, height=height)
    except (KeyError, TypeError, ValueError, ConfigError):
        return None
