"""The networks on which the kernels are measured, with what each needs to be converted."""

import functools
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import evo  # first, to turn telemetry off

# isort: split
import numpy as np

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
    photos: str | None = "scenes"  # to calibrate on
    path: Path | None = None

    @property
    def reference(self):
        built_in = self.name.startswith("resnet")
        return self.path or (self.name if built_in else data() / f"models/{self.name}.onnx")

    def engine(self, format, mode, **settings):
        model = self.int8_path if format == "I8" and self.photos else self.reference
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
        """The model converted with the defaults."""
        path = _kept_file(f"{self.name}_i8")
        if not path.exists():
            frames = sorted((data() / self.photos).iterdir())[:100] if self.photos else None
            with warnings.catch_warnings(action="ignore", category=evo.EvoWarning):
                report = evo.convert(
                    self.reference, "I8", path, frames, self.recipe, self.task, force=True
                )
            print(str(report).partition("\n\n")[0], flush=True)
        return path

    @functools.cached_property
    def dynamic_path(self):
        """The model with its matrix products quantised dynamically, by onnxruntime's tool."""
        from onnxruntime.quantization import quantize_dynamic

        path = _kept_file(f"{self.name}_dynamic")
        if not path.exists():
            quantize_dynamic(self.reference, path, op_types_to_quantize=["MatMul"])
        return path

    def for_peers(self, form):
        """Return the path of a copy with fixed shapes, simplified by onnxslim.

        The form is a format, or else "dynamic" or "static" for 8 bits from onnxruntime's tools.
        """
        import onnxslim

        form = "FP32" if form == "BF16" else form
        path = _kept_file(f"{self.name}_{form}_slim")
        if not path.exists() and form == "static":
            self._quantise_statically(path)
        elif not path.exists():
            source = {"FP32": "reference", "I8": "int8_path", "dynamic": "dynamic_path"}[form]
            graph = find_model(getattr(self, source)).load_graph()
            fix_input_shapes(graph, self.shapes)
            path.write_bytes(onnxslim.slim(graph).SerializeToString())
        return path

    def _quantise_statically(self, path):
        """Take the ranges from one random input, so the file serves only for timing."""
        from onnxruntime.quantization import QuantType, quantize_static

        random = np.random.default_rng(0)
        feeds = iter([{name: random.random(shape, "f") for name, shape in self.shapes.items()}])
        quantize_static(
            self.for_peers("FP32"),
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv", "Gemm", "MatMul"],
            activation_type=QuantType.QUInt8,
        )


def _kept_file(stem):
    """Return a path in the folder that EVO_BENCH_FILES names, or else in a temporary one."""
    return Path(os.environ.get("EVO_BENCH_FILES", _scratch.name), f"{stem}.onnx")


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


# Each one's height and width. Those named "random" are exported with random weights.
ATTENTION_NETWORKS = {
    "dinov2-small": (224, 224),  # facebook/dinov2-small
    "vit-base": (224, 224),  # google/vit-base-patch16-224
    "swin-tiny": (224, 224),  # microsoft/swin-tiny-patch4-window7-224
    "clip-b32-vision-random": (224, 224),
    "mobilevit-s-random": (256, 256),
    "depth-anything-s-random": (518, 686),
    "detr-r50": (800, 1066),  # facebook/detr-resnet-50
    "rtdetr-r18-random": (640, 640),
}


def attention_networks():
    """Return those that are in the folder which EVO_BENCH_MODELS names."""
    folder, networks = os.environ.get("EVO_BENCH_MODELS"), []
    for name, (height, width) in ATTENTION_NETWORKS.items():
        if folder and (path := Path(folder, name, "model.onnx")).exists():
            recipe = evo.Preprocess(width=width, height=height, fit="stretch", layout="NCHW")
            networks.append(Network(name, recipe=recipe, photos=None, path=path))
    return networks


def chosen_networks(words):
    """Return the networks that `words` name or give the .onnx paths of, or else NETWORKS."""
    files = [Network(Path(word).stem, path=Path(word)) for word in words if word.endswith(".onnx")]
    return [x for x in (*NETWORKS, *attention_networks()) if x.name in words] + files or NETWORKS
