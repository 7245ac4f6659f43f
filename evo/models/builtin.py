"""Where the built-in models' weights are published, and how they take their images."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evo.errors import ModelError
from evo.frames.recipe import Preprocess
from evo.models import cache, hub


@dataclass(frozen=True)
class HubFile:
    """A file on Hugging Face, pinned by its revision and its checksum."""

    repo: str
    revision: str
    file: str
    sha256: str

    def download(self, scratch: Path) -> bytes:
        """Download the file into a temporary folder in `scratch`, check it, and return it."""
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            data = hub.download(self.repo, self.revision, self.file, Path(folder)).read_bytes()
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise ModelError(
                f"The download of {self.file} from {self.repo} has the wrong checksum, so it was "
                "discarded. Try again, and check any proxy or mirror (HF_ENDPOINT)."
            )
        return data


@dataclass(frozen=True)
class BuiltIn:
    """A model that is known by name: its published files, its preprocessing and its task."""

    weights: HubFile
    labels: HubFile
    recipe: Preprocess
    task: Mapping[str, Any]  # as in a config's table, such as {"task": "classify"}

    def fetch(self, lease: cache.Lease) -> Path:
        """Return the ONNX file, downloading its weights and building it on first use."""
        key = cache.key_of(self.weights.sha256, self.labels.sha256)
        return cache.entry("zoo", key, self._build, lease) / "model.onnx"

    def _build(self, folder: Path) -> None:
        from safetensors.numpy import load

        from evo.models.resnet import build_resnet

        names = json.loads(self.labels.download(folder))["id2label"]
        labels = [names[str(index)] for index in range(len(names))]
        model = build_resnet(load(self.weights.download(folder)), labels)
        (folder / "model.onnx").write_bytes(model.SerializeToString())


def _imagenet_recipe(crop_fraction: float) -> Preprocess:
    return Preprocess(
        fit="center-crop",
        crop_fraction=crop_fraction,
        interpolation="cubic-antialias",
        color="rgb",
        scale=1 / 255,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )


_TIMM = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"
_MICROSOFT = "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19"
_IMAGENET_LABELS = HubFile(
    *_MICROSOFT, "config.json", "a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e"
)

BUILT_IN = {
    "resnet18": BuiltIn(
        HubFile(
            *_TIMM,
            "model.safetensors",
            "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        ),
        _IMAGENET_LABELS,
        _imagenet_recipe(0.95),
        {"task": "classify"},
    ),
    "resnet50": BuiltIn(
        HubFile(
            *_MICROSOFT,
            "model.safetensors",
            "9c6061af1f450bb0847e529fd742aa5066017be379c71bbf5546b198e5b13a1e",
        ),
        _IMAGENET_LABELS,
        _imagenet_recipe(0.875),
        {"task": "classify"},
    ),
}
