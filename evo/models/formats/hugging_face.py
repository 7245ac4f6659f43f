"""Reads the task and the recipe from the JSON files of a Hugging Face repository."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any, TypeVar, cast

from evo.errors import ConfigError, ModelError
from evo.frames.geometry import Size
from evo.frames.recipe import Preprocess, to_gray
from evo.models.description import Description
from evo.models.formats.image_processors import processor_recipe, timm_recipe
from evo.models.model import Model

FILES = CONFIG, PREPROCESSOR, PROCESSOR = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
FILE_BYTES = 2**24  # a config with ImageNet-21k's labels has about 2 MB
_MAX_CLASS_ID = 10**6

_DETR_TYPES = (
    *("detr", "conditional_detr", "deformable_detr", "rt_detr", "rt_detr_v2", "d_fine"),
    *("table-transformer", "yolos"),
)
# How each family makes one vector of its tokens. Others, such as SigLIP and BEiT, pool with layers
# of their own, so only an output that has been through those will do.
_POOLING = {
    **dict.fromkeys(("vit", "vit_mae", "vit_msn", "deit", "yolos", "clip_vision_model"), "first"),
    **dict.fromkeys(("dinov2", "dinov2_with_registers", "dinov3_vit"), "first"),
    **dict.fromkeys(("swin", "swinv2", "donut-swin", "focalnet", "ijepa"), "mean"),
}
_ACTIVATIONS = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "none",
}
_MALFORMED = (AttributeError, KeyError, IndexError, TypeError, ValueError, ArithmeticError)

Json = Mapping[str, Any]
P = TypeVar("P", bound=PurePath)
T = TypeVar("T")


def folders_of(model_file: P) -> list[P]:
    """Return where a model's JSON files may be, nearest first. Repositories keep it in onnx/."""
    folder = model_file.parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


def describe(model: Model, folders: Sequence[Path]) -> Description | None:
    """Return what the files say, or None if they are absent or describe no image model."""
    config_path = _find(CONFIG, folders)
    if not config_path:
        return None
    processor_path, processor = _read_processor(folders)
    try:
        config = _read(config_path)
    except ModelError:
        if processor_path:
            raise
        return None  # any program may keep a config.json
    if isinstance(config.get("pretrained_cfg"), dict):
        return _combine(
            str(config_path),
            lambda: _timm_task(config, model),
            lambda: _for_input(partial(timm_recipe, config["pretrained_cfg"]), config, model),
        )
    if not isinstance(config.get("model_type"), str):
        return None
    about_images = {"image_size", "num_channels", "vision_config", "backbone_config", "backbone"}
    has_processor = processor.keys() & {"size", "image_mean", "image_processor_type"}
    if not (has_processor or config.keys() & about_images):
        return None

    def read_recipe() -> Preprocess | None:
        if not processor_path:
            return None
        return _for_input(partial(processor_recipe, processor, config["model_type"]), config, model)

    source = f"{config_path} and {processor_path.name}" if processor_path else str(config_path)
    return _combine(source, lambda: _transformers_task(config, model), read_recipe)


def _read_processor(folders: Sequence[Path]) -> tuple[Path | None, Json]:
    """Return the image processor's file and its settings, choosing as transformers does."""
    if path := _find(PROCESSOR, folders):
        settings = _read(path).get("image_processor")
        if isinstance(settings, dict):
            return path, settings
    path = _find(PREPROCESSOR, folders)
    return path, _read(path) if path else {}


def _combine(
    source: str, read_task: Callable[[], Json], read_recipe: Callable[[], Preprocess | None]
) -> Description:
    """Read the task and the recipe apart, so that the user need supply only the one that fails."""
    task, task_problem = _attempt(read_task)
    recipe, recipe_problem = _attempt(read_recipe)
    return Description(source, task, recipe, task_problem, recipe_problem)


def _attempt(read: Callable[[], T]) -> tuple[T | None, str | None]:
    """Return what a function gives, or else why it failed."""
    try:
        return read(), None
    except ConfigError as error:
        return None, str(error).rstrip(".")
    except _MALFORMED as error:
        return None, f"an entry is missing or malformed ({type(error).__name__}: {error})"


def _find(name: str, folders: Sequence[Path]) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _read(path: Path) -> Json:
    """Parse a file that holds one JSON object."""
    try:
        if path.stat().st_size > FILE_BYTES:
            raise ModelError(f"{path} is larger than the limit of {FILE_BYTES:,} bytes.")
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); download it again.") from None
    if not isinstance(document, dict):
        raise ModelError(f"{path} does not hold a JSON object; download it again.")
    return document


def _for_input(read: Callable[[Size | None], Preprocess], config: Json, model: Model) -> Preprocess:
    """Return the recipe that `read` gives for the graph's size, with what the graph leaves free."""
    shapes = (spec.shape for spec in model.inputs if spec.shape and len(spec.shape) == 4)
    _, channels, height, width = next(shapes, (None,) * 4)
    if width in (1, 3) and channels not in (1, 3):  # it came through TensorFlow
        channels, height, width = width, channels, height
    is_fixed = isinstance(width, int) and isinstance(height, int)
    recipe = read(cast(Size, (width, height)) if is_fixed else None)
    if isinstance(channels, int):
        return recipe
    recipe |= Preprocess(layout="NCHW")
    count = config.get("num_channels", 3)
    if count not in (1, 3):
        raise ConfigError(f"the model takes {count!r:.20} channels, and pictures have 1 or 3")
    return to_gray(recipe) if count == 1 else recipe


def _transformers_task(config: Json, model: Model) -> Json:
    """Return the task of the model class that the config names."""
    if not config.get("architectures"):
        raise ConfigError(f"{CONFIG} names no architecture")
    architecture, family = config["architectures"][0], config["model_type"]
    labels = _labels(config.get("id2label"))
    if "ForImageClassification" in architecture:
        return {"task": "classify", **labels, **_activation(config, model)}
    if architecture.endswith("ForObjectDetection") and family in _DETR_TYPES:
        return {"task": "detect", "decoder": "detr", **labels}
    if architecture.endswith("ForSemanticSegmentation"):
        return {"task": "pixel-map", **labels}
    if architecture.endswith("ForDepthEstimation"):
        return {"task": "pixel-map", "kind": "depth"}
    if architecture.endswith(("Model", "ModelWithProjection")):
        return {"task": "embed", "pooling": _POOLING.get(family, "none")}
    raise ConfigError(f"Evo has no task for {architecture:.60}")


def _timm_task(config: Json, model: Model) -> Json:
    """Return the task of a timm model, which without classes gives its features."""
    is_headless = config.get("architectures") == ["TimmWrapperModel"]
    if is_headless or config.get("num_classes", config["pretrained_cfg"].get("num_classes")) == 0:
        return {"task": "embed", "pooling": "none"}
    names = config.get("label_names") or config.get("id2label")
    if isinstance(names, list):
        descriptions = config.get("label_descriptions") or {}
        names = {index: descriptions.get(name, name) for index, name in enumerate(names)}
    return {"task": "classify", **_labels(names), **_activation(config, model)}


def _activation(config: Json, model: Model) -> dict[str, str]:
    """Return a classifier's `activation` argument, as transformers' pipeline chooses it."""
    problem = config.get("problem_type")
    if problem is not None and problem not in _ACTIVATIONS:
        raise ConfigError(f"Evo does not know the problem_type {problem!r:.40}")
    # Whoever exported the model may have added the activation, which must not be applied twice.
    is_activated = any(facts.activation for facts in model.output_facts.values())
    if problem is None or (is_activated and problem != "regression"):
        return {}
    activation = _ACTIVATIONS[problem]
    is_one_class = activation == "softmax" and len(config.get("id2label") or ()) == 1
    return {"activation": "sigmoid" if is_one_class else activation}


def _labels(id2label: Mapping[Any, Any] | None) -> dict[str, Any]:
    """Return a task's `labels` argument, if there are any. A class without one gets its number."""
    if not id2label:
        return {}
    names = {int(class_id): str(label) for class_id, label in id2label.items()}
    if min(names) < 0 or max(names) > _MAX_CLASS_ID:
        raise ConfigError(f"id2label has a class outside 0 to {_MAX_CLASS_ID:,}")
    return {"labels": [names.get(index, str(index)) for index in range(max(names) + 1)]}
