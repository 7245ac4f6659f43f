"""Labels in one form, whatever files they came from, and how they find their images."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from evo._util.text import counted, listing
from evo.errors import ConfigError

_EXAMPLES = 3
_TWIN_FOLDERS = "images", "labels"  # which stand in for each other in YOLO's data sets


@dataclass(frozen=True)
class TrueObject:
    """One labelled object, in COCO's terms.

    box: x, y, width and height.
    mask: polygons, each a list of x and y in turn, or run lengths.
    keypoints: x, y and visibility in turn.
    area: of its mask, if the labels say.
    """

    class_id: int
    box: Sequence[float]
    mask: Any = None
    keypoints: Sequence[float] = ()
    area: float | None = None
    is_crowd: bool = False


@dataclass(frozen=True)
class Truth:
    """The labels of some images.

    objects: by image. An image that is labelled as a whole has one object, with no box.
    names: by class number, or None if the classes have only numbers.
    sizes: the width and height at which each image was labelled, if the labels say.
    in_fractions: whether coordinates are fractions of an image's sides, and not pixels.
    notes: what the user should know of how the labels were read.
    """

    objects: Mapping[Path, Sequence[TrueObject]]
    names: Mapping[int, str] | None
    sizes: Mapping[Path, tuple[int, int]] = field(default_factory=dict)
    in_fractions: bool = False
    notes: Sequence[str] = ()


def pair_by_name(images: Iterable[Path], labelled: Iterable[PurePath]) -> dict[Path, PurePath]:
    """Return each image's namesake among the labels' paths, whatever its suffix.

    Of several with one name, those pair up whose folders, and then whose suffixes, agree most.
    """
    pairs: dict[Path, PurePath] = {}
    for ours, theirs in _groups(images, labelled, lambda path: normalised(path.stem)):
        is_plain = len(ours) == len(theirs) == 1
        pairs |= {ours[0]: theirs[0]} if is_plain else _pair_by_folders(ours, theirs)
    return _within_splits(pairs)


def _within_splits(pairs: dict[Path, PurePath]) -> dict[Path, PurePath]:
    """Leave out such a pair as val/1.jpg and train/1.txt, if other images there go with val/."""
    folders = {image: (_folders(image), _folders(label)) for image, label in pairs.items()}
    splits = {ours: theirs for ours, theirs in folders.values() if ours[-1:] == theirs[-1:] != ()}

    def is_across(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
        split = splits.get(ours, theirs)
        return len(split) == len(theirs) and split[:-1] == theirs[:-1] and split != theirs

    return {image: label for image, label in pairs.items() if not is_across(*folders[image])}


def _folders(path: PurePath) -> tuple[str, ...]:
    return tuple(part for part in path.parent.parts if part not in _TWIN_FOLDERS)


def _pair_by_folders(images: list[Path], labels: list[PurePath]) -> dict[Path, PurePath]:
    def key(path: PurePath, depth: int, with_suffix: bool) -> object:
        return *_folders(path)[::-1][:depth], with_suffix and path.suffix.lower()

    pairs: dict[Path, PurePath] = {}
    deepest = max(len(path.parts) for path in (*images, *labels))
    for depth, with_suffix in itertools.product(range(deepest, -1, -1), (True, False)):
        for ours, theirs in _groups(
            images, labels, partial(key, depth=depth, with_suffix=with_suffix)
        ):
            if len(ours) + len(theirs) > 2:
                raise ConfigError(
                    f"Cannot tell which labels go with which image: {examples([*ours, *theirs])} "
                    "have one name. Give the images and labels of one folder, or rename them."
                )
            pairs[ours[0]] = theirs[0]
        paired = set(pairs.values())
        images = [image for image in images if image not in pairs]
        labels = [label for label in labels if label not in paired]
    return pairs


def _groups(
    images: Iterable[Path], labels: Iterable[PurePath], key: Callable[[PurePath], object]
) -> list[tuple[list[Path], list[PurePath]]]:
    """Return the images and the labels of each key that has both."""
    groups = defaultdict[object, tuple[list[Path], list[PurePath]]](lambda: ([], []))
    for image in images:
        groups[key(image)][0].append(image)
    for label in labels:
        groups[key(label)][1].append(label)
    return [group for group in groups.values() if all(group)]


def pairing_notes(
    images: Collection[Path],
    labelled: Collection[PurePath],
    pairs: Mapping[Path, PurePath],
    fate: str,
) -> list[str]:
    """Say what found no partner, and the `fate` of such an image. Raise ConfigError if none did."""
    if not pairs:
        raise ConfigError(
            f"No image has labels. The images are {examples(image.name for image in images)}, and "
            f"there are labels for {examples(label.name for label in labelled) or 'none'}."
        )
    paired, notes = set(pairs.values()), []
    if lone := [image.name for image in images if image not in pairs]:
        notes.append(f"No labels for {counted(len(lone), 'image')}, {fate}: {examples(lone)}.")
    if lone := [label.name for label in labelled if label not in paired]:
        amount = counted(len(lone), "image")
        notes.append(f"Labels for {amount} not given, which are left out: {examples(lone)}.")
    return notes


def normalised(name: str) -> str:
    """Return a name in one Unicode form. macOS stores a file's accents apart from their letters."""
    return unicodedata.normalize("NFKC", name)


def examples(names: Iterable[object]) -> str:
    """Return the first few names, and how many more there are."""
    names = list(names)
    more = [f"{len(names) - _EXAMPLES:,} more"] if len(names) > _EXAMPLES else []
    return listing([*names[:_EXAMPLES], *more], "and") if names else ""
