"""Reads labels in YOLO's text files: a line for each object, in fractions of its image.

After the class number comes a box's centre and size, the same and then keypoints, or a polygon's
points, as for masks and oriented boxes.
"""

import contextlib
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from evo._util.documents import read_document, read_text
from evo._util.tensors import Array
from evo._util.text import counted
from evo.analysis.accuracy.truth import TrueObject, Truth, examples, pair_by_name, pairing_notes
from evo.errors import ConfigError
from evo.tasks.labels import read_labels

_NAME_LISTS = "classes.txt", "labels.txt"
_YAML_FILES = "data.yaml", "data.yml", "dataset.yaml", "*.yaml", "*.yml"
_NAME_FILES = "classes.txt", "*.names", *_YAML_FILES, "labels.txt", "*.labels"
_LEVELS_UP = 2  # from labels/val, or valid/labels, to the data set's folder
_SLACK = 0.25  # by which a coordinate may lie beyond the image
_SEPARATOR = re.compile(r"\s*;\s*|,?\s+")


def read_yolo(folder: Path, images: Sequence[Path]) -> Truth:
    """Return the labels of all the images. One without a file has no objects."""
    files = [
        path
        for path in sorted(folder.rglob("*.[tT][xX][tT]"))
        if path.name.lower() not in _NAME_LISTS and not path.name.startswith(".")
    ]
    pairs = pair_by_name(images, files)
    notes = pairing_notes(images, files, pairs, "which count as empty")
    lines = {image: _read_lines(Path(path)) for image, path in pairs.items()}
    step = _keypoint_step([values for each in lines.values() for values in each.values()], folder)
    objects: dict[Path, list[TrueObject]] = {image: [] for image in images}
    repeats = 0
    for image, each in lines.items():
        distinct = {values.tobytes(): (place, values) for place, values in each.items()}
        objects[image] = [_to_object(place, values, step) for place, values in distinct.values()]
        repeats += len(each) - len(distinct)
    if repeats:
        notes.append(f"Left out {counted(repeats, 'line')} repeated in the same file.")
    names = None
    if name_file := _find_file(folder, _NAME_FILES):
        names = dict(enumerate(read_labels(name_file) or ()))
        notes.append(f"The names of the labels' classes are from {name_file}.")
        for place, values in (line for each in lines.values() for line in each.items()):
            if values[0] >= len(names):
                raise ConfigError(f"{place}: {name_file} has no name for class {values[0]:.0f}.")
    return Truth(objects, names, in_fractions=True, notes=notes)


def _find_file(folder: Path, patterns: Sequence[str]) -> Path | None:
    """Return the nearest file that describes the data set. Ultralytics' YAML may have any name."""
    for each in folder, *folder.resolve().parents[:_LEVELS_UP]:
        files = sorted(each.glob("[!.]*"))
        for pattern in patterns:
            found = [path for path in files if fnmatch(path.name.lower(), pattern)]
            found = [path for path in found if path.is_file()]
            if pattern in ("*.yaml", "*.yml"):
                found = [path for path in found if _has_names(path)]
            if len(found) > 1 and len({read_labels(path) for path in found}) > 1:
                raise ConfigError(
                    f"{examples(found)} name different classes. Copy the right one into {folder}."
                )
            if found:
                return found[0]
    return None


def _has_names(path: Path) -> bool:
    with contextlib.suppress(ConfigError, OSError):  # it may be any other program's
        return re.search(r"^names\s*:", read_text(path), re.MULTILINE) is not None
    return False


def _read_lines(path: Path) -> dict[str, Array]:
    """Return each line's numbers, by its place as a message gives it."""
    lines = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        place, text = f"{path}, line {number}", line.partition("#")[0].strip(" \t\xa0,;")
        if not text:
            continue
        words = _SEPARATOR.split(text)
        # Between other separators, a comma is a decimal one.
        words = [word.replace(",", ".") for word in words] if words[1:] else text.split(",")
        try:
            values = np.array([word.strip('"') for word in words], float)
        except ValueError:
            raise ConfigError(
                f"{place}: expected a class number and coordinates, as in 0 0.5 0.5 0.2 0.4, not "
                f"{line!r:.60}."
            ) from None
        if not np.isfinite(values).all() or values[0] < 0 or values[0] % 1:
            raise ConfigError(f"{place}: expected a class number and finite coordinates.")
        lines[place] = values
    return lines


def _keypoint_step(lines: Sequence[Array], folder: Path) -> int:
    """Return how many numbers each keypoint has, or 0 if the lines are boxes or polygons.

    A line's length alone can be a polygon's too. But keypoints come in one number throughout, and
    have a visibility of 0, 1 or 2, or else a `kpt_shape` in the data set's YAML.
    """
    lines = [values for values in lines if len(values) > 5]
    if len({len(values) for values in lines}) != 1:
        return 0
    boxes, rest = np.split(np.array(lines)[:, 1:], [4], axis=1)
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():
        return 3
    if rest.shape[1] % 2:
        return 0
    if path := _find_file(folder, _YAML_FILES):
        document = read_document(path)
        return 2 if isinstance(document, dict) and "kpt_shape" in document else 0
    points = rest.reshape(len(rest), -1, 2)
    is_in_box = (np.abs(points - boxes[:, None, :2]) <= boxes[:, None, 2:] / 2).all(axis=2)
    is_oriented_box = points.shape[1] == 2
    if not is_oriented_box and (is_in_box | ~points.any(axis=2)).mean() > 0.5:
        raise ConfigError(
            f"The lines in {folder} could be polygons, or boxes with {points.shape[1]} keypoints. "
            f"Add a data.yaml with the classes' names and, for keypoints, kpt_shape: "
            f"[{points.shape[1]}, 2]."
        )
    return 0


def _to_object(place: str, values: Array, step: int) -> TrueObject:
    class_id, numbers = int(values[0]), values[1:]
    is_polygon = len(numbers) > 4 and not step
    if len(numbers) < 4 or (is_polygon and len(numbers) % 2):
        raise ConfigError(
            f"{place} has {counted(len(numbers), 'number')} after the class. A box has 4, a "
            "polygon two for each point, and a pose the same count on every line. Labels have no "
            "scores."
        )
    fractions = numbers if is_polygon else numbers[:4]
    has_negative_side = not is_polygon and numbers[2:4].min() < 0
    if has_negative_side or fractions.min() < -_SLACK or fractions.max() > 1 + _SLACK:
        raise ConfigError(f"{place}: coordinates must be fractions of the image, from 0 to 1.")
    if is_polygon:
        points = numbers.reshape(-1, 2)
        box = [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]
        return TrueObject(class_id, box, [numbers.tolist()])
    x, y, width, height = numbers[:4].tolist()
    keypoints = numbers[4:].reshape(-1, step or 3)
    if step == 2:
        keypoints = np.column_stack([keypoints, 2 * keypoints.any(axis=1)])
    box = [x - width / 2, y - height / 2, width, height]
    return TrueObject(class_id, box, keypoints=keypoints.ravel().tolist())
