"""Turns the settings of transformers' image processors, and of timm, into recipes."""

import math
import re
from collections.abc import Mapping
from typing import Any

from evo.errors import ConfigError
from evo.frames.geometry import Size
from evo.frames.recipe import Preprocess

Json = Mapping[str, Any]

_NEAREST, _BILINEAR, _BICUBIC = 0, 2, 3  # Pillow's numbers
_FILTERS = {_NEAREST: "nearest", _BILINEAR: "linear-antialias", _BICUBIC: "cubic-antialias"}
_TIMM_FILTERS = {"nearest": _NEAREST, "bilinear": _BILINEAR, "bicubic": _BICUBIC}

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_CROPPED = {"default_to_square": False, "do_center_crop": True}
_DETR = {**_IMAGENET, "resample": _BILINEAR, "default_to_square": False, "max_size": 1333}

# What each processor does where its file is silent. One that is not listed may take steps that its
# file does not show, so it is refused.
_PROCESSORS: dict[str, Json] = {
    "vit": {**_HALVES, "resample": _BILINEAR},
    "beit": {**_HALVES, "resample": _BICUBIC},
    "deit": {**_HALVES, "resample": _BICUBIC, "do_center_crop": True},
    "siglip": {**_HALVES, "resample": _BICUBIC},
    "convnext": {**_HALVES, "resample": _BICUBIC, "default_to_square": False, "crop_pct": 0.875},
    "clip": {**_CLIP, **_CROPPED, "resample": _BICUBIC},
    "bit": {**_CLIP, **_CROPPED, "resample": _BICUBIC},
    "mobilenetv1": {**_HALVES, **_CROPPED, "resample": _BILINEAR},
    "mobilenetv2": {**_HALVES, **_CROPPED, "resample": _BILINEAR},
    "segformer": {**_IMAGENET, "resample": _BILINEAR},
    "dpt": {**_HALVES, "resample": _BICUBIC},
    "detr": _DETR,
    "conditionaldetr": _DETR,
    "deformabledetr": _DETR,
    "yolos": {**_DETR, "ensure_multiple_of": 16},
    "rtdetr": {**_IMAGENET, "resample": _BILINEAR, "do_normalize": False},
}
# For old files that do not name their processor.
_PROCESSOR_OF_MODEL = {"resnet": "convnext", "regnet": "convnext", "swin": "vit", "dinov2": "bit"}


def recipe(stated: Json, model_type: str, fixed_size: Size | None) -> Preprocess:
    """Return the recipe in a preprocessor_config.json, or raise ConfigError if Evo lacks it.

    `fixed_size` is the input's size if the graph fixes it, and then replaces the file's.
    """
    name = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    family = re.sub(r"(ImageProcessor|FeatureExtractor).*|[_-]", "", name or model_type).lower()
    family = family if name else _PROCESSOR_OF_MODEL.get(family, family)
    if family not in _PROCESSORS:
        raise ConfigError(f"Evo does not know the steps of the processor {name or model_type:.60}")
    settings = {**_PROCESSORS[family]}
    settings |= {key: value for key, value in stated.items() if value is not None}
    if settings.get("pad_size") or (family == "dpt" and settings.get("do_pad")):
        raise ConfigError("Evo cannot pad as this processor does")
    if settings["resample"] not in _FILTERS:
        raise ConfigError(f"Evo has no filter for resample = {settings['resample']!r:.20}")
    normalises = settings.get("do_normalize", True)
    values = Preprocess(
        color="rgb",
        interpolation=_FILTERS[settings["resample"]],
        scale=settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1,
        mean=settings["image_mean"] if normalises else 0,
        std=settings["image_std"] if normalises else 1,
    )
    return values | _with_fixed_size(_geometry(settings, family), fixed_size)


def timm_recipe(settings: Json, fixed_size: Size | None) -> Preprocess:
    """Return the recipe in timm's `pretrained_cfg`."""
    _, height, width = settings["input_size"]
    fraction, mode = settings.get("crop_pct") or 0.875, settings.get("crop_mode") or "center"
    if fixed_size and list(fixed_size[::-1]) == (settings.get("test_input_size") or [])[1:]:
        fraction = settings.get("test_crop_pct") or fraction
    if mode == "center":
        geometry = Preprocess(fit="center-crop", crop_fraction=fraction, width=width, height=height)
    elif mode == "squash" and fraction == 1:
        geometry = Preprocess(fit="stretch", width=width, height=height)
    else:
        raise ConfigError(f"Evo has no fit for crop_mode {mode!r:.20} with crop_pct {fraction}")
    values = Preprocess(
        interpolation=_FILTERS[_TIMM_FILTERS[settings["interpolation"]]],
        scale=1 / 255,
        mean=settings["mean"],
        std=settings["std"],
    )
    return values | _with_fixed_size(geometry, fixed_size)


def _geometry(settings: Json, family: str) -> Preprocess:
    """Return the fields that say how a picture is resized and cropped."""
    if not settings.get("do_resize", True):
        raise ConfigError("the processor does not resize, so it states no input size")
    size = _size_table(settings["size"], settings.get("default_to_square", True))
    short_side = size.get("shortest_edge")
    if family == "convnext":
        side = size["shortest_edge"]
        square = Preprocess(width=side, height=side)
        if side >= 384:  # from this size on, the processor does not crop
            return square | Preprocess(fit="stretch")
        return square | Preprocess(fit="center-crop", crop_fraction=settings["crop_pct"])
    if settings.get("do_center_crop") and family != "vit":
        crop = _size_table(settings["crop_size"], is_square=True)
        if crop != size:
            return _center_crop(short_side, crop["width"], crop["height"])
    if short_side or settings.get("keep_aspect_ratio"):
        return Preprocess(
            fit="short-side",
            short_side=short_side or min(size["width"], size["height"]),
            long_side=size.get("longest_edge", settings.get("max_size")),
            multiple_of=settings.get("ensure_multiple_of"),
        )
    return Preprocess(fit="stretch", width=size["width"], height=size["height"])


def _size_table(size: Any, is_square: bool) -> Json:
    """Return a size as a table. Older files give one number, or a height and a width."""
    if isinstance(size, int):
        return {"height": size, "width": size} if is_square else {"shortest_edge": size}
    if isinstance(size, list):
        return dict(zip(("height", "width"), size, strict=True))
    return {key: value for key, value in size.items() if value is not None}


def _center_crop(short_side: int | None, width: int, height: int) -> Preprocess:
    """Return the fit that resizes the short side, and then keeps a square from the middle."""
    if not short_side or width != height or width > short_side:
        raise ConfigError("Evo crops only a square, from a picture that has kept its proportions")
    fraction = width / short_side
    if width / fraction < short_side:  # it would be rounded down to a side one pixel shorter
        fraction = math.nextafter(fraction, 0)
    return Preprocess(fit="center-crop", crop_fraction=fraction, width=width, height=height)


def _with_fixed_size(geometry: Preprocess, fixed_size: Size | None) -> Preprocess:
    """Return the geometry for a graph that may take only one size."""
    if not fixed_size:
        return geometry
    if geometry.fit == "short-side":  # the whole picture, unpadded, at the only size there is
        geometry = Preprocess(fit="stretch")
    return geometry | Preprocess(width=fixed_size[0], height=fixed_size[1])
