"""Turns the settings of transformers' image processors, and of timm, into recipes."""

import math
import re
from collections.abc import Mapping
from typing import Any

from evo.errors import ConfigError
from evo.frames.geometry import Size
from evo.frames.recipe import FREE_SIZE_FITS, Preprocess

Json = Mapping[str, Any]

_NEAREST, _BILINEAR, _BICUBIC = 0, 2, 3  # Pillow's numbers
_FILTERS = {_NEAREST: "nearest-exact", _BILINEAR: "linear-antialias", _BICUBIC: "cubic-antialias"}
_TIMM_FILTERS = {"nearest": _NEAREST, "bilinear": _BILINEAR, "bicubic": _BICUBIC}
_CONVNEXT_UNCROPPED = 384  # from this size on, its processor stretches the whole picture

_COMMON = {
    "do_resize": True,
    "size": None,
    "default_to_square": True,
    "resample": _BILINEAR,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
}
_HALVES = {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5}
_IMAGENET = _HALVES | {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = _HALVES | {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_CUBIC = {"resample": _BICUBIC}
_MAY_CROP = {"do_center_crop": False}
_CROPS_SHORT_SIDE = {"default_to_square": False, "do_center_crop": True}
_DETR = _IMAGENET | {"default_to_square": False, "max_size": 1333}

# The keys that each processor reads beyond the common ones, with what it does where its file is
# silent. A processor that is not listed may take steps that its file does not show.
_PROCESSORS: dict[str, Json] = {
    "vit": _HALVES | _MAY_CROP,
    "beit": _HALVES | _CUBIC | _MAY_CROP,
    "deit": _HALVES | _CUBIC | {"do_center_crop": True},
    "siglip": _HALVES | _CUBIC | _MAY_CROP,
    "convnext": _HALVES | _CUBIC | {"default_to_square": False, "crop_pct": 0.875},
    "clip": _OPENAI | _CUBIC | _CROPS_SHORT_SIDE,
    "bit": _OPENAI | _CUBIC | _CROPS_SHORT_SIDE,
    "mobilenetv1": _HALVES | _CROPS_SHORT_SIDE,
    "mobilenetv2": _HALVES | _CROPS_SHORT_SIDE,
    "mobilevit": _CROPS_SHORT_SIDE | {"do_flip_channel_order": True},
    "efficientnet": _HALVES | _CUBIC | _MAY_CROP | {"rescale_offset": False, "include_top": True},
    "segformer": _IMAGENET,
    "dpt": _HALVES | _CUBIC | {"keep_aspect_ratio": False, "ensure_multiple_of": 1},
    "detr": _DETR,
    "conditionaldetr": _DETR,
    "deformabledetr": _DETR,
    "yolos": _DETR,
    "rtdetr": _IMAGENET | {"do_normalize": False, "default_to_square": False},
}
# For old files that do not name their processor.
_PROCESSOR_OF_MODEL = {"resnet": "convnext", "regnet": "convnext", "swin": "vit", "dinov2": "bit"}

# Keys that leave one RGB picture as it is: they name things, or concern batches and training
# labels, or do nothing without a step that another key turns on.
_HARMLESS = {
    *("image_processor_type", "feature_extractor_type", "processor_class", "transformers_version"),
    *("return_tensors", "device", "data_format", "input_data_format", "model_input_names"),
    *("disable_grouping", "do_convert_rgb", "do_pad", "pad_and_return_pixel_mask"),
    *("format", "do_convert_annotations", "reduce_labels", "do_reduce_labels"),
    *("crop_size", "image_mean", "image_std", "size_divisor"),
    "do_flip_channels",  # in Apple's MobileViT files; transformers reads do_flip_channel_order
}
_HARMLESS_IF_OFF = {"do_center_crop", "do_normalize", "use_square_size"}


def processor_recipe(stated: Json, model_type: str, fixed_size: Size | None) -> Preprocess:
    """Return the recipe in an image processor's settings, or raise ConfigError if Evo lacks it.

    `fixed_size` is the input's size if the graph fixes it, and then replaces the file's.
    """
    family = _family(stated, model_type)
    settings = _settings(stated, family)
    return _pixel_values(settings) | _with_fixed_size(_geometry(settings, family), fixed_size)


def timm_recipe(settings: Json, fixed_size: Size | None) -> Preprocess:
    """Return the recipe in timm's `pretrained_cfg`."""
    _, height, width = settings["input_size"]
    fraction, mode = settings.get("crop_pct") or 0.875, settings.get("crop_mode") or "center"
    if fixed_size and list(fixed_size[::-1]) == (settings.get("test_input_size") or [])[1:]:
        fraction = settings.get("test_crop_pct") or fraction
    fits = {"center": "center-crop", "squash": "stretch-crop"}
    if mode not in fits:
        raise ConfigError(f"Evo has no fit for crop_mode {mode!r:.20}")
    geometry = Preprocess(fit=fits[mode], crop_fraction=fraction, width=width, height=height)
    values = Preprocess(
        interpolation=_FILTERS[_TIMM_FILTERS[settings["interpolation"]]],
        scale=1 / 255,
        mean=settings["mean"],
        std=settings["std"],
    )
    return values | _with_fixed_size(geometry, fixed_size)


def _family(stated: Json, model_type: str) -> str:
    """Return the processor's key in _PROCESSORS."""
    name = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    family = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$|[_-]", "", name or model_type)
    family = family.lower() if name else _PROCESSOR_OF_MODEL.get(family, family)
    if family not in _PROCESSORS:
        raise ConfigError(f"Evo does not know the steps of the processor {name or model_type:.60}")
    return family


def _settings(stated: Json, family: str) -> Json:
    """Return a file's settings over its processor's defaults, if Evo understands every key."""
    settings = {**_COMMON, **_PROCESSORS[family]}
    stated = {key: value for key, value in stated.items() if value is not None}
    for key, value in stated.items():
        is_harmless = key in _HARMLESS or key[:1] == "_" or (key in _HARMLESS_IF_OFF and not value)
        if not (key in settings or is_harmless):
            raise ConfigError(f"Evo cannot follow the processor's {key:.40} = {value!r:.40}")
    if stated.get("do_pad") and stated.get("size_divisor"):
        raise ConfigError("Evo cannot pad to the processor's size_divisor")
    return settings | stated


def _pixel_values(settings: Json) -> Preprocess:
    """Return the fields that say what becomes of each pixel."""
    if settings["resample"] not in _FILTERS:
        raise ConfigError(f"Evo has no filter for resample = {settings['resample']!r:.20}")
    normalises, rescales = settings.get("do_normalize"), settings["do_rescale"]
    mean, std = (settings["image_mean"], settings["image_std"]) if normalises else (0, 1)
    # EfficientNet's processor may subtract 1 after scaling, and divide by the deviation again.
    if rescales and settings.get("rescale_offset"):
        mean = [value + 1 for value in _per_channel(mean)]
    if settings.get("include_top"):
        pairs = zip(_per_channel(std), _per_channel(settings["image_std"]), strict=True)
        std = [first * second for first, second in pairs]
    return Preprocess(
        color="bgr" if settings.get("do_flip_channel_order") else "rgb",
        interpolation=_FILTERS[settings["resample"]],
        scale=settings["rescale_factor"] if rescales else 1,
        mean=mean,
        std=std,
    )


def _per_channel(value: Any) -> list[float]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * 3 if len(values) == 1 else values


def _geometry(settings: Json, family: str) -> Preprocess:
    """Return the fields that say how a picture is resized and cropped."""
    if not (settings["do_resize"] and settings["size"]):
        raise ConfigError("the processor states no size to resize to")
    size = _size_table(settings["size"], settings["default_to_square"])
    if family == "convnext":
        side = size["shortest_edge"]
        if side >= _CONVNEXT_UNCROPPED:
            return Preprocess(fit="stretch", width=side, height=side)
        return _crop("center-crop", side, side, settings["crop_pct"])
    if settings.get("do_center_crop"):
        crop = _size_table(settings["crop_size"], is_square=True)
        if crop != size:
            return _crop_of_resized(size, crop["width"], crop["height"])
    if "shortest_edge" in size:
        return Preprocess(
            fit="short-side",
            short_side=size["shortest_edge"],
            long_side=size.get("longest_edge", settings.get("max_size")),
        ) | (Preprocess(multiple_of=16, rounding="down") if family == "yolos" else None)
    width, height, multiple = size["width"], size["height"], settings.get("ensure_multiple_of", 1)
    if not settings.get("keep_aspect_ratio"):
        width, height = (round(side / multiple) * multiple for side in (width, height))
        return Preprocess(fit="stretch", width=width, height=height)
    if width != height:
        raise ConfigError("Evo follows keep_aspect_ratio only with a square size")
    return Preprocess(fit="nearest-side", short_side=width, multiple_of=multiple)


def _size_table(size: Any, is_square: bool) -> Json:
    """Return a size as a table. Older files give one number, or a height and a width."""
    if isinstance(size, int):
        return {"height": size, "width": size} if is_square else {"shortest_edge": size}
    if isinstance(size, list):
        return dict(zip(("height", "width"), size, strict=True))
    table = {key: value for key, value in size.items() if value is not None}
    if set(table) not in (
        {"height", "width"},
        {"shortest_edge"},
        {"shortest_edge", "longest_edge"},
    ):
        raise ConfigError(f"Evo cannot follow the processor's size {table!r:.80}")
    return table


def _crop_of_resized(size: Json, width: int, height: int) -> Preprocess:
    """Return the fit that resizes a picture to `size`, and then keeps its middle."""
    if size.keys() == {"shortest_edge"}:
        fit, resized = "center-crop", (size["shortest_edge"],) * 2
    else:
        fit, resized = "stretch-crop", (size.get("width", 0), size.get("height", 0))
    if width > resized[0] or width * resized[1] != height * resized[0]:
        raise ConfigError(f"Evo cannot crop {width}x{height} from a size of {size!r:.80}")
    fraction = width / resized[0]
    while width / fraction < resized[0] or height / fraction < resized[1]:
        fraction = math.nextafter(fraction, 0)  # or a side would be rounded down by a pixel
    return _crop(fit, width, height, fraction)


def _crop(fit: str, width: int, height: int, fraction: float) -> Preprocess:
    return Preprocess(fit=fit, width=width, height=height, crop_fraction=fraction, rounding="down")


def _with_fixed_size(geometry: Preprocess, fixed_size: Size | None) -> Preprocess:
    """Return the geometry for a graph that may take only one size."""
    if not fixed_size:
        return geometry
    if geometry.fit in FREE_SIZE_FITS:  # the whole picture, unpadded, at the only size there is
        geometry = Preprocess(fit="stretch")
    return geometry | Preprocess(width=fixed_size[0], height=fixed_size[1])
