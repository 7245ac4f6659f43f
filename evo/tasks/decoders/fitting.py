"""Fitting a built-in decoder to a model, and naming the right decoder when it does not fit."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence

from evo._util.options import advice
from evo._util.tensors import Tensors, TensorSpec
from evo._util.text import listing
from evo.errors import ConfigError, FrameError
from evo.frames.geometry import Size
from evo.frames.recipe import Preprocess
from evo.tasks.coco import COCO
from evo.tasks.decoders import DECODERS
from evo.tasks.decoders.base import (
    Candidates,
    Decoder,
    Layout,
    Shape,
    Signature,
    WrongOutputsError,
    has_mask_prototypes,
    is_grid,
)
from evo.tasks.labels import embedded_labels
from evo.tasks.outputs import specs_of
from evo.tasks.task import ModelInfo, use_own_task

_OTHER_TASKS = ("segment", "pose", "obb", "classify", "depth", "semantic")  # Ultralytics' names
_COCO_POSE_ROWS = 56  # a box, one class, and 17 keypoints of three values


def check_task(name: str, metadata: Mapping[str, str]) -> None:
    """Raise ConfigError if Ultralytics' metadata says that the model is not a plain detector."""
    task = metadata.get("task", "detect")
    # Other exporters may use the same key for words of their own.
    if task in _OTHER_TASKS or (task != "detect" and DECODERS[name] is DECODERS["yolov8"]):
        how = f" Try {use_own_task()}." if task in _OTHER_TASKS else ""
        raise ConfigError(f"This model's task is {task!r}; Detect reads only boxes.{how}")


def suggest_task(model: ModelInfo, needs_recipe: bool = False) -> str:
    """Return a sentence that names the task whose outputs these plainly are, or else "".

    With `needs_recipe`, a decoder that would bring no recipe for this model is left out.
    """
    labels = embedded_labels(model.metadata)
    signature = signature_of(model, len(labels) if labels else None)
    layouts = {name: layout for name, layout in _fitting(signature) if _is_plain(layout, signature)}
    tables = [shape for shape in signature.of_rank(3).values() if _has_grid(shape, signature)]
    if tables and has_mask_prototypes(signature):
        return _try_task("give masks", "Segment", "segment")
    if not labels and [shape[1] for shape in tables] == [_COCO_POSE_ROWS]:
        return _try_task("give keypoints", "Pose", "pose")
    if needs_recipe:
        layouts = {
            name: each for name, each in layouts.items() if each.recipe or DECODERS[name].recipe
        }
    # YOLOX's table can have the shape of YOLOv5's, but only Ultralytics gives it this name.
    names = sorted(layouts, key=lambda name: (name, *layouts[name].names) == ("yolox", "output0"))
    if not names:
        return ""
    how = advice(
        f"postprocess=evo.Detect({names[0]!r})",
        f"--detect {names[0]}",
        f'postprocess = {{ task = "detect", decoder = "{names[0]}" }}',
    )
    return f" Its outputs fit the decoder {listing(names)}. Try {how}."


def _try_task(seems_to: str, kind: str, name: str) -> str:
    how = advice(f"evo.{kind}()", f"--task {name}", f'postprocess = "{name}"')
    return f" It seems to {seems_to} too. Try {how}."


def _fitting(model: Signature) -> Iterator[tuple[str, Layout]]:
    """Yield each decoder whose shapes a model has, under its first name."""
    seen: list[Decoder] = []
    for name, decoder in DECODERS.items():
        if decoder not in seen and (layout := _find_layout(name, model)):
            yield name, layout
        seen.append(decoder)


def _is_plain(layout: Layout, model: Signature) -> bool:
    """Return whether a layout fits by more than the rank of one output, as any map would."""
    shape = dict(model.outputs)[layout.names[0]]
    return (
        len(layout.names) > 1
        or _has_grid(shape, model)
        or layout.class_count == (model.label_count or len(COCO))
        or (layout.class_count is None and shape[2] == 6)
    )


def _has_grid(shape: Shape, model: Signature) -> bool:
    return any(is_grid(size, model.input_size) for size in shape[1:])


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
    if layout is None or outputs[layout.names[0]].shape[:-2] not in ((), (1,)):
        hint = " Give it one frame at a time."
        if layout is None:
            hint = suggest_decoder(name, signature, outputs)
        raise FrameError(_shape_mismatch(name, specs_of(outputs)) + hint)
    if layout.needs_labels:
        raise FrameError(layout.needs_labels)
    try:
        return layout.decode([outputs[output] for output in layout.names], size, threshold)
    except WrongOutputsError as error:
        hint = suggest_decoder(name, signature, outputs)
        raise FrameError(f"The {name} decoder does not fit this model: {error}.{hint}") from None


def suggest_decoder(name: str, model: Signature, outputs: Tensors | None = None) -> str:
    """Return a sentence that names the other decoders that fit, or "" if none does.

    They are judged by the shapes, and by the values too if `outputs` is given.
    """
    if has_mask_prototypes(model):
        return _try_task("give masks", "Segment", "segment")
    fitting: dict[str, Layout] = {}
    for other, layout in _fitting(model):
        if DECODERS[other] is DECODERS[name]:
            continue
        with contextlib.suppress(FrameError):
            if outputs and model.input_size:
                tensors = [outputs[output] for output in layout.names]
                layout.decode(tensors, model.input_size, DECODERS[other].score)
            fitting[other] = layout
    counts = None, model.label_count
    same_count = [other for other, layout in fitting.items() if layout.class_count in counts]
    best = same_count if model.label_count and same_count else list(fitting)
    by_name = f"the decoder {listing(map(repr, best))}"
    how = advice(by_name, f"--detect {listing(best)}", by_name)
    return f" Try {how}." if best else ""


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
