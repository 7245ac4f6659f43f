"""Reads the labels of a folder that has a subfolder for each class."""

from collections.abc import Sequence
from pathlib import Path

from evo.analysis.accuracy.truth import TrueObject, Truth, pair_by_name, pairing_notes
from evo.errors import ConfigError
from evo.frames.files import list_files


def read_class_folders(folder: Path, images: Sequence[Path]) -> Truth:
    """Return the class of each image that is in a subfolder, or that has a namesake there."""
    files = {path: path.relative_to(folder).parts for path in list_files(str(folder))[0]}
    classes = {path.absolute(): parts[0] for path, parts in files.items() if len(parts) > 1}
    if not classes:
        raise ConfigError(
            f"{folder} has no subfolders with images. A classifier's labels are a folder for each "
            f"class, as in {folder / 'cat' / '1.jpg'}."
        )
    own = {image: image.absolute() for image in images if image.absolute() in classes}
    others = classes.keys() - own.values()
    pairs = {**own, **pair_by_name((image for image in images if image not in own), sorted(others))}
    notes = pairing_notes(images, classes, pairs, "which are left out")
    numbers = {name: number for number, name in enumerate(dict.fromkeys(classes.values()))}
    objects = {image: [TrueObject(numbers[classes[Path(pairs[image])]], ())] for image in pairs}
    return Truth(objects, {number: name for name, number in numbers.items()}, notes=notes)
