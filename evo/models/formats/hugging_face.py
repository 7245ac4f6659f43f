"""Reads the task and the recipe from the JSON files of a Hugging Face repository."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, TypeVar

from evo.errors import ConfigError, ModelError
from evo.frames.recipe import Preprocess
from evo.models.description import Description
from evo.models.formats import image_processors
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
    config_path, processor_path = _find(CONFIG, folders), _find(PREPROCESSOR, folders)
    if not config_path:
        return None
    try:
        config = _read(config_path)
    except ModelError:
        if processor_path:
            raise
        return None  # any program may keep a config.json
    if isinstance(config.get("pretrained_cfg"), dict):
        return _combine(
            str(config_path),
            lambda: _timm_task(config),
            lambda: image_processors.timm_recipe(config["pretrained_cfg"], _fixed_size(model)),
        )
    if not isinstance(config.get("model_type"), str):
        return None
    processor = _read(processor_path) if processor_path else {}
    about_images = {"image_size", "num_channels", "vision_config", "backbone_config", "backbone"}
    if not (config.keys() & about_images or processor.keys() & {"size", "image_mean"}):
        return None

    def read_recipe() -> Preprocess | None:
        if not processor_path:
            return None
        return image_processors.recipe(processor, config["model_type"], _fixed_size(model))

    source = f"{config_path} and {PREPROCESSOR}" if processor_path else str(config_path)
    return _combine(source, lambda: _transformers_task(config, model), read_recipe)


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


def _fixed_size(model: Model) -> tuple[int, int] | None:
    """Return the width and height of the model's NCHW input, if the graph fixes them."""
    shapes = (spec.shape for spec in model.inputs if spec.shape and len(spec.shape) == 4)
    height, width = next(shapes, (None,) * 4)[2:]
    return (width, height) if isinstance(width, int) and isinstance(height, int) else None


def _transformers_task(config: Json, model: Model) -> Json:
    """Return the task of the model class that the config names."""
    if not config.get("architectures"):
        raise ConfigError(f"{CONFIG} names no architecture")
    architecture = config["architectures"][0]
    if "ForImageClassification" in architecture:
        task = {"task": "classify", **_labels(config.get("id2label"))}
        is_activated = any(facts.activation for facts in model.output_facts.values())
        if config.get("problem_type") == "multi_label_classification" and not is_activated:
            task["activation"] = "sigmoid"
        return task
    if architecture.endswith("ForObjectDetection") and config["model_type"] in _DETR_TYPES:
        return {"task": "detect", "decoder": "detr", **_labels(config.get("id2label"))}
    if architecture.endswith("ForSemanticSegmentation"):
        return {"task": "pixel-map", **_labels(config.get("id2label"))}
    if architecture.endswith("ForDepthEstimation"):
        return {"task": "pixel-map"}
    if architecture.endswith(("Model", "ModelWithProjection")):
        return {"task": "embed"}
    raise ConfigError(f"Evo has no task for {architecture:.60}")


def _timm_task(config: Json) -> Json:
    """Return the task of a timm model, which without classes gives its features."""
    if config.get("num_classes", config["pretrained_cfg"].get("num_classes")) == 0:
        return {"task": "embed"}
    names = config.get("label_names") or config.get("id2label")
    if isinstance(names, list):
        descriptions = config.get("label_descriptions") or {}
        names = {index: descriptions.get(name, name) for index, name in enumerate(names)}
    return {"task": "classify", **_labels(names)}


def _labels(id2label: Mapping[Any, Any] | None) -> dict[str, Any]:
    """Return a task's `labels` argument, if there are any. A class without one gets its number."""
    if not id2label:
        return {}
    names = {int(class_id): str(label) for class_id, label in id2label.items()}
    if min(names) < 0 or max(names) > _MAX_CLASS_ID:
        raise ConfigError(f"id2label has a class outside 0 to {_MAX_CLASS_ID:,}")
    return {"labels": [names.get(index, str(index)) for index in range(max(names) + 1)]}
