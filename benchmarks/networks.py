"""The networks on which the kernels are measured, with what each needs to be converted."""

import functools
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import evo
from benchmarks.work import data
from evo.graph.passes.input_shapes import fix_input_shapes
from evo.models.lookup import find_model

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_CROP = {"fit": "center-crop", "crop_fraction": 0.875, "interpolation": "linear-antialias"}
_scratch = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Network:
    name: str
    task: object = None
    recipe: evo.Preprocess | None = None
    photos: str = "scenes"
    path: Path | None = None

    @property
    def reference(self):
        built_in = self.name.startswith("resnet")
        return self.path or (self.name if built_in else data() / f"models/{self.name}.onnx")

    def engine(self, format, mode, **settings):
        model = self.int8_path if format == "I8" else self.reference
        settings |= {"preprocess": self.recipe, "runtime": evo.Runtime()}
        return evo.Engine(model, f"{format}:CPU", mode, **settings)

    @functools.cached_property
    def shapes(self):
        model = find_model(self.reference)
        if model.expected_shapes():
            return model.expected_shapes()
        return {model.inputs[0].name: (1, 3, self.recipe.height, self.recipe.width)}

    @functools.cached_property
    def int8_path(self):
        """The model converted with the defaults. EVO_BENCH_FILES names a folder to keep it in."""
        path = Path(os.environ.get("EVO_BENCH_FILES", _scratch.name), f"{self.name}_i8.onnx")
        if not path.exists():
            frames = sorted((data() / self.photos).iterdir())[:100]
            with warnings.catch_warnings(action="ignore", category=evo.EvoWarning):
                report = evo.convert(
                    self.reference, "I8", path, frames, self.recipe, self.task, force=True
                )
            print(str(report).partition("\n\n")[0], flush=True)
        return path

    def for_peers(self, format):
        """Return the path of a copy with fixed shapes, simplified by onnxslim."""
        import onnxslim

        path = Path(_scratch.name, f"{self.name}_{'i8' if format == 'I8' else 'float'}_slim.onnx")
        if not path.exists():
            graph = find_model(self.int8_path if format == "I8" else self.reference).load_graph()
            fix_input_shapes(graph, self.shapes)
            path.write_bytes(onnxslim.slim(graph).SerializeToString())
        return path


NETWORKS = [
    Network("resnet18", evo.Classify(), photos="photos"),
    Network("resnet50", evo.Classify(), photos="photos"),
    Network("yolox_nano", evo.Detect("yolox")),
    Network("rfb320", evo.Detect("ultraface")),
    Network("yunet", recipe=evo.Preprocess(width=320, height=320, color="bgr", scale=1)),
    Network("yolov8n_320", evo.Detect("yolov8")),
    Network("yolo11n_320", evo.Detect("yolov8")),
    Network("mobilenetv2", evo.Classify(), evo.Preprocess(**_IMAGENET, **_CROP), "photos"),
]


def chosen_networks(words):
    """Return the networks that `words` name, or whose .onnx paths they give, or else all."""
    files = [Network(Path(word).stem, path=Path(word)) for word in words if word.endswith(".onnx")]
    return [network for network in NETWORKS if network.name in words] + files or NETWORKS
