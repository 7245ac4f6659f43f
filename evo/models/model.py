"""A model file, identified by its content."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from evo._util import limits
from evo._util.tensors import ImageInput, TensorSpec
from evo.errors import ModelError
from evo.models import cache

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class Model:
    """Holds no weights. Opening one that the cache has seen does not even parse it."""

    path: Path
    fingerprint: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: Mapping[str, str]
    quantised: bool
    image_input: ImageInput | None = None  # if an engine has a recipe for its only input

    def expected_shapes(self) -> dict[str, tuple[int, ...]] | None:
        """The input shapes that most frames will have, if they are known. A free batch is 1."""
        if self.image_input:
            return {self.inputs[0].name: self.image_input.shape}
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

    @property
    def default_devices(self) -> str:
        return "I8:CPU" if self.quantised else "FP32:CPU"

    def check_allowed(self, name: str, format: str) -> None:
        """A format is the lowest precision that a device may use."""
        if self.quantised and format != "I8":
            raise ModelError(
                f"{name} is quantised to 8 bits, which {format} does not allow. Use I8."
            )

    def load_graph(self) -> "ModelProto":
        """A fresh, cleaned copy of the graph, with its weights."""
        from evo.graph.passes import clean

        return clean.clean(self.load_source_graph())

    def load_source_graph(self) -> "ModelProto":
        """A fresh copy of the graph as the file has it, with its weights."""
        from evo.graph import onnx_files

        try:
            graph = onnx_files.load(self.path)
        except OSError as error:
            raise _unreadable(error, self.path) from None
        self._check_fingerprint()
        return graph

    def copy_to(self, folder: Path) -> Path:
        """Copy the model's file and its external data byte for byte, and return the new path."""
        from evo.graph import onnx_files

        self._check_fingerprint()
        for name in (
            self.path.name,
            *onnx_files.external_files(onnx_files.read(self.path), self.path),
        ):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path.parent / name, folder / name)
        self._check_fingerprint()
        return folder / self.path.name

    def _check_fingerprint(self) -> None:
        _check_unchanged(self.path, open_model(self.path).fingerprint == self.fingerprint)


def open_model(path: Path, checksum: str | None = None) -> Model:
    """`checksum` is the file's, if that has only just been taken."""
    path = path.absolute()
    checksum = checksum or _checksum(path, path)

    def describe(folder: Path) -> None:
        from evo.graph import onnx_files, summary

        facts = summary.describe(onnx_files.read(path), path)
        _check_unchanged(path, _checksum(path, path) == checksum)
        (folder / "facts.json").write_text(json.dumps(facts))

    facts = json.loads((cache.entry("facts", checksum, describe) / "facts.json").read_bytes())
    external = [_checksum(path.parent / name, path) for name in facts["external"]]
    return Model(
        path,
        cache.key_of(checksum, *external),
        _specs(facts["inputs"]),
        _specs(facts["outputs"]),
        facts["metadata"],
        facts["quantised"],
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
    try:
        if not file.is_file() and file.exists():
            raise ModelError(f"{file} is not a file; name the .onnx file itself.")
        limit = limits.MODEL_BYTES if file == model else limits.EXTERNAL_BYTES
        if (size := file.stat().st_size) > limit:
            hint = " Save a larger model with external data." * (file == model)
            raise ModelError(f"{file} has {size:,} bytes; the limit is {limit:,}.{hint}")
        # A hub's cache links both the model and its data into one other folder.
        if not any(
            map(file.resolve().is_relative_to, (model.parent.resolve(), model.resolve().parent))
        ):
            raise ModelError(f"{model} keeps weights outside its own folder, by the link {file}.")
        return cache.checksum(file)
    except OSError as error:
        raise _unreadable(error, model) from None


def _unreadable(error: OSError, model: Path) -> ModelError:
    if Path(error.filename or model) == model:
        return ModelError(f"Cannot read the model {model}: {error.strerror}.")
    return ModelError(
        f"Cannot read {error.filename}, the external data of {model.name}: {error.strerror}. "
        "Keep the two together."
    )


def _check_unchanged(path: Path, unchanged: bool) -> None:
    if not unchanged:
        raise ModelError(f"{path} changed while it was in use; open the engine again.")
