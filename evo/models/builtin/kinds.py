"""The two kinds of built-in model: one published as ONNX, and one built from its weights.

Either is kept as a cache entry, so an interrupted download leaves nothing, and of several processes
that want the same model, one downloads it while the others wait.
"""

import json
import pkgutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evo import cache
from evo.frames.recipe import Preprocess
from evo.models.builtin.downloads import HubFile, WebFile

_MODEL_FILE = "model.onnx"


@dataclass(frozen=True, kw_only=True)
class BuiltIn(ABC):
    """A model that is known by name: its published files, its preprocessing and its task."""

    recipe: Preprocess | None
    task: Mapping[str, Any]  # as in a config's table, such as {"task": "classify"}

    def fetch(self, lease: cache.Lease) -> Path:
        """Return the ONNX file, which is downloaded or built on first use."""
        return cache.entry("zoo", self._cache_key(), self._write, lease) / _MODEL_FILE

    @abstractmethod
    def _cache_key(self) -> str:
        """Return a key of the published files alone, so that an upgrade needs no network."""

    @abstractmethod
    def _write(self, folder: Path) -> None:
        """Write the ONNX file into an empty folder."""


@dataclass(frozen=True, kw_only=True)
class PublishedOnnx(BuiltIn):
    """A model whose authors publish it as an ONNX file."""

    file: WebFile

    def _cache_key(self) -> str:
        return cache.digest(self.file.sha256)

    def _write(self, folder: Path) -> None:
        (folder / _MODEL_FILE).write_bytes(self.file.download())


@dataclass(frozen=True, kw_only=True)
class PublishedWeights(BuiltIn):
    """A model whose graph Evo builds from safetensors, with the labels in a config.json."""

    weights: HubFile
    labels: HubFile
    builder: str  # "module:function", by name because importing it imports onnx

    def _cache_key(self) -> str:
        return cache.digest(self.weights.sha256, self.labels.sha256)

    def _write(self, folder: Path) -> None:
        from safetensors.numpy import load_file

        build = pkgutil.resolve_name(self.builder)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            names = json.loads(self.labels.download(Path(scratch)).read_bytes())["id2label"]
            labels = [names[str(index)] for index in range(len(names))]
            model = build(load_file(self.weights.download(Path(scratch))), labels)
        (folder / _MODEL_FILE).write_bytes(model.SerializeToString())
