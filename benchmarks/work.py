"""The models and inputs that the benchmarks share."""

import functools
import itertools
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np

import evo
from benchmarks import by_hand
from evo.models.lookup import find_model
from evo.scheduling.machine import read_machine

CORES = read_machine().cores
KINDS = "tensors", "jpeg", "bgr", "nv12", "video"
FRAMES = {"resnet18": 16, "resnet50": 8, "yolox_nano": 24, "yolov8n_320": 24, "rfb320": 96}
"""The frames in one sample."""
_scratch = tempfile.TemporaryDirectory()


def data():
    if "EVO_TEST_DATA" not in os.environ:
        sys.exit("This benchmark needs the test data; set EVO_TEST_DATA to its folder.")
    return Path(os.environ["EVO_TEST_DATA"])


@functools.cache
def models():
    built_in = {name: find_model(name).path for name in ("resnet18", "resnet50")}
    return built_in | {name: data() / f"models/{name}.onnx" for name in FRAMES.keys() - built_in}


def noise(engine):
    return np.random.default_rng(0).random(engine.inputs[0].shape, np.float32)


def written(name, content):
    """Write a temporary file, and return its path."""
    path = Path(_scratch.name, name)
    path.write_bytes(content)
    return path


@dataclass(frozen=True)
class Case:
    """One workload: a model, a kind of input, a run mode and a number of instances."""

    model: str
    kind: str
    mode: str
    instances: int = 1

    @property
    def published(self):
        return models()[self.model]

    @property
    def cleaned(self):
        return _cleaned(self.model)

    @property
    def size(self):
        return {"bgr": (1920, 1080), "nv12": (1920, 1080), "video": (768, 432)}.get(self.kind)

    def shares(self):
        """Return the inputs for each instance."""
        count = FRAMES[self.model] // self.instances
        if self.kind == "video":
            return [_clip(count)] * self.instances
        items = itertools.cycle(_items(self.model, self.kind))
        return [list(itertools.islice(items, count)) for _ in range(self.instances)]


@functools.cache
def _cleaned(model):
    """Return the path of a copy whose weights are not inputs, simplified by onnxslim."""
    import onnxslim

    graph = onnxslim.slim(find_model(models()[model]).load_graph())
    return written(f"{model}.onnx", graph.SerializeToString())


@functools.lru_cache(maxsize=1)
def _items(model, kind):
    photos = sorted((data() / ("photos" if model.startswith("resnet") else "scenes")).iterdir())
    if kind == "jpeg":
        return photos
    frames = [cv2.resize(cv2.imread(str(path)), (1920, 1080)) for path in photos[:16]]
    if kind == "tensors":
        return [by_hand.tensor(by_hand.RECIPES[model], frame) for frame in frames]
    return frames if kind == "bgr" else [evo.Frame(x, "bgr").to_array("nv12") for x in frames]


@functools.cache
def _clip(frames):
    path = Path(_scratch.name, f"{frames}.mp4")
    with av.open(data() / "video/cars.mp4") as source, av.open(path, "w") as target:
        stream = target.add_stream("libx264", rate=25, width=768, height=432)
        for picture in itertools.islice(source.decode(video=0), 200, 200 + frames):
            target.mux(stream.encode(av.VideoFrame.from_ndarray(picture.to_ndarray(), "yuv420p")))
        target.mux(stream.encode(None))
    return path
