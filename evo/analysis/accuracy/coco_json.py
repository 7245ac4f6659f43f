"""Reads labels in COCO's JSON."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath, PureWindowsPath
from typing import Annotated, Any

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    NonNegativeInt,
    TypeAdapter,
    ValidationError,
)

from evo.analysis.accuracy.truth import TrueObject, Truth, pair_by_name, pairing_notes
from evo.errors import ConfigError

MAX_BYTES = 2**30
_OVERHANG = 1.1  # of an image's side, beyond which a box is outside it


def _as_text(value: object) -> object:
    """Return an id or a name as text. pandas writes the id 7 as 7.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip() if type(value) in (int, str) else value


_Text = Annotated[str, BeforeValidator(_as_text)]
_Side = Annotated[FiniteFloat, Field(ge=0)]


def _in_threes(values: list[float]) -> list[float]:
    if len(values) % 3:
        raise ValueError("each keypoint should be x, y and visibility")
    return values


@dataclass(slots=True)
class _Image:
    id: _Text
    file_name: _Text
    width: int | None = None
    height: int | None = None


@dataclass(slots=True)
class _Category:
    id: _Text
    name: _Text


@dataclass(slots=True)
class _RunLengths:
    size: tuple[int, int]
    counts: str | list[NonNegativeInt]


@dataclass(slots=True)
class _Annotation:
    image_id: _Text
    category_id: _Text
    bbox: tuple[FiniteFloat, FiniteFloat, _Side, _Side]
    segmentation: list[list[FiniteFloat]] | _RunLengths | None = None
    keypoints: Annotated[list[FiniteFloat], AfterValidator(_in_threes)] | None = None
    area: _Side | None = None
    iscrowd: bool | None = None


@dataclass(slots=True)
class _File:
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(path: Path, images: Sequence[Path]) -> Truth:
    """Return the labels of those images that the file lists."""
    file = _parse(path)
    _check_distinct(path, "image id", (image.id for image in file.images))
    _check_distinct(path, "file_name", (image.file_name for image in file.images))
    _check_distinct(path, "category id", (category.id for category in file.categories))
    class_ids = {category.id: number for number, category in enumerate(file.categories)}
    image_ids, objects = {image.id for image in file.images}, defaultdict(list)
    for position, each in enumerate(file.annotations):
        for key, known in ("image_id", image_ids), ("category_id", class_ids):
            if (value := getattr(each, key)) not in known:
                raise ConfigError(f"{path}: annotations[{position}] has the unknown {key} {value}.")
        mask, keypoints = _mask_of(each), each.keypoints or ()
        objects[each.image_id].append(
            TrueObject(
                class_ids[each.category_id],
                each.bbox,
                mask,
                keypoints,
                each.area,
                bool(each.iscrowd),
            )
        )
    _check_boxes(path, file)
    # A Windows path takes either kind of slash.
    listed = {PurePath(PureWindowsPath(image.file_name).as_posix()): image for image in file.images}
    pairs = pair_by_name(images, listed)
    notes = pairing_notes(images, listed, pairs, "which are left out")
    entries = {image: listed[name] for image, name in pairs.items()}
    return Truth(
        {image: objects[entry.id] for image, entry in entries.items()},
        {class_ids[category.id]: category.name for category in file.categories},
        {image: (e.width, e.height) for image, e in entries.items() if e.width and e.height},
        notes=notes,
    )


def _parse(path: Path) -> _File:
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(document, dict) or not document.keys() >= {*_File.__annotations__}:
        raise ConfigError(
            f"{path} is not in COCO's form, which has images, annotations and categories."
        )
    try:
        return TypeAdapter(_File).validate_python(document)
    except ValidationError as failure:
        first = failure.errors()[0]
        place = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"][:3])
        raise ConfigError(f"{path}: {place[1:]}: {first['msg']}.") from None


def _check_distinct(path: Path, kind: str, values: Iterable[str]) -> None:
    for value, count in Counter(values).most_common(1):
        if count > 1:
            raise ConfigError(f"{path} has the {kind} {value} more than once.")


def _check_boxes(path: Path, file: _File) -> None:
    """Refuse boxes that are all in fractions or all corners, which would merely score badly."""
    if not file.annotations:
        return
    sizes = {image.id: (image.width or np.inf, image.height or np.inf) for image in file.images}
    limits = np.array([sizes[each.image_id] for each in file.annotations])
    starts, sides = np.split(np.array([each.bbox for each in file.annotations]), 2, axis=1)
    could_be_corners = ((starts <= sides) & (sides <= limits + 1)).all()
    if max(starts.max(), sides.max()) <= 1:
        mistake = "in fractions"
    elif could_be_corners and (starts + sides > _OVERHANG * limits).any():
        mistake = "two corners"
    else:
        return
    raise ConfigError(
        f"{path}: every bbox seems to be {mistake}. COCO's is x, y, width and height in pixels."
    )


def _mask_of(annotation: _Annotation) -> Any:
    mask = annotation.segmentation
    if isinstance(mask, _RunLengths):
        return {"size": list(mask.size), "counts": mask.counts}
    return [polygon for polygon in mask or () if len(polygon) >= 6] or None
