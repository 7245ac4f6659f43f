"""A model file, identified by its content."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from evo import cache
from evo._util import limits
from evo._util.tensors import ImageInput, OutputFacts, TensorSpec
from evo.errors import ModelError

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class Model:
    """A model file's path, content hash, inputs and outputs. It holds no weights."""

    path: Path
    fingerprint: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: Mapping[str, str]
    quantised: bool
    image_input: ImageInput | None = None  # if an engine has a recipe of one fixed size
    output_facts: Mapping[str, OutputFacts] = field(default_factory=dict, compare=False)
    # Keeps the cache entries that hold this file, or were made from it, from being evicted.
    lease: cache.Lease = field(default_factory=cache.Lease, compare=False, repr=False)

    def expected_shapes(self) -> dict[str, tuple[int, ...]] | None:
        """Return the shapes that most frames will have, if known. A dynamic batch counts as 1."""
        if self.image_input:
            others = dict(self.image_input.other_shapes)
            return {
                spec.name: others.get(spec.name, self.image_input.shape) for spec in self.inputs
            }
        shapes = {}
        for spec in self.inputs:
            sizes = list(spec.shape or ())
            if len(sizes) > 1 and not isinstance(sizes[0], int):
                sizes[0] = 1
            fixed = tuple(size for size in sizes if isinstance(size, int))
            if spec.shape is None or len(fixed) < len(sizes):
                return None
            shapes[spec.name] = fixed
        return shapes

    def load_graph(self) -> "ModelProto":
        """Read the graph with its weights, and clean it. Each call returns a new copy."""
        from evo.graph.passes import clean

        return clean.clean(self.load_source_graph())

    def load_source_graph(self) -> "ModelProto":
        """Read the graph with its weights, as the file has it. Each call returns a new copy."""
        from evo.graph import onnx_files

        try:
            graph = onnx_files.load(self.path)
        except OSError as error:
            raise _read_error(error, self.path) from None
        self._check_fingerprint()
        return graph

    def copy_to(self, folder: Path) -> Path:
        """Copy the model's file and its external data byte for byte, and return the new path."""
        from evo.graph import onnx_files

        self._check_fingerprint()
        # The backends take paths as UTF-8, which the original's name need not be.
        copy = folder / self.path.name.encode(errors="backslashreplace").decode()
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.path, copy)
        for name in onnx_files.external_files(onnx_files.read(self.path), self.path):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path.parent / name, folder / name)
        self._check_fingerprint()
        return copy

    def _check_fingerprint(self) -> None:
        _check_unchanged(self.path, open_model(self.path).fingerprint == self.fingerprint)


def open_model(path: Path, checksum: str | None = None) -> Model:
    """Hash and summarise a model file. One that the cache has seen is not even parsed.

    Pass the file's `checksum` if it has only just been taken.
    """
    path = path.absolute()
    lease = cache.Lease()
    lease.add_entry_of(path)
    checksum = checksum or _checksum(path, path)

    def describe(folder: Path) -> None:
        from evo.graph import onnx_files, summary

        facts = summary.describe(onnx_files.read(path), path)
        _check_unchanged(path, _checksum(path, path) == checksum)
        (folder / "facts.json").write_text(json.dumps(facts))

    while_reading = cache.Lease()
    folder = cache.entry("facts", cache.key_of(checksum), describe, while_reading)
    facts = json.loads((folder / "facts.json").read_bytes())
    external = [_checksum(path.parent / name, path) for name in facts["external"]]
    return Model(
        path,
        cache.digest(checksum, *external),
        _specs(facts["inputs"]),
        _specs(facts["outputs"]),
        facts["metadata"],
        facts["quantised"],
        output_facts={name: OutputFacts(*row) for name, row in facts["output_facts"].items()},
        lease=lease,
    )


def _specs(rows: Sequence[Any]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(name, None if shape is None else tuple(shape), _dtype(dtype))
        for name, shape, dtype in rows
    )


def _dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        # It teaches numpy names such as bfloat16, and loads more slowly than most models.
        import ml_dtypes  # noqa: F401

        return np.dtype(name)


def _checksum(file: Path, model: Path) -> str:
    """Hash a model's file or its external data, once its size and its place have been checked."""
    try:
        if not file.is_file() and file.exists():
            raise ModelError(f"{file} is not a file; name the .onnx file itself.")
        limit = limits.MODEL_BYTES if file == model else limits.EXTERNAL_BYTES
        if (size := file.stat().st_size) > limit:
            hint = " Save a larger model with external data." if file == model else ""
            raise ModelError(f"{file} has {size:,} bytes; the limit is {limit:,}.{hint}")
        if not any(file.resolve().is_relative_to(folder) for folder in _allowed_folders(model)):
            raise ModelError(f"{model} keeps weights outside its own folder, by the link {file}.")
        return cache.checksum(file)
    except OSError as error:
        raise _read_error(error, model) from None


def _allowed_folders(model: Path) -> list[Path]:
    """Return the folders into which a link to a model's external data may lead."""
    own_folder = model.parent.resolve()
    folders = [own_folder, model.resolve().parent]
    # Hugging Face's cache links each file of models--OWNER--NAME/snapshots/ into the repository's
    # blobs/, and from there a large one into the blobs/ that all repositories share.
    for parent in own_folder.parents:
        repository = parent.parent
        if parent.name == "snapshots" and "--" in repository.name:
            folders += repository / "blobs", repository.parent / "blobs"
    return folders


def _read_error(error: OSError, model: Path) -> ModelError:
    if Path(error.filename or model) == model:
        return ModelError(f"Cannot read the model {model}: {error.strerror}.")
    return ModelError(
        f"Cannot read {error.filename}, the external data of {model.name}: {error.strerror}. "
        "Keep the two together."
    )


def _check_unchanged(path: Path, unchanged: bool) -> None:
    if not unchanged:
        raise ModelError(f"{path} changed while it was in use; open the engine again.")
