"""The models and inputs that the benchmarks share."""

import os
import sys
from pathlib import Path

import numpy as np

from evo.zoo import find_model


def data():
    if "EVO_TEST_DATA" not in os.environ:
        sys.exit("This benchmark needs the test data; set EVO_TEST_DATA to its folder.")
    return Path(os.environ["EVO_TEST_DATA"])


def models():
    built_in = {name: find_model(name)[0].path for name in ("resnet18", "resnet50")}
    return built_in | {name: data() / f"models/{name}.onnx" for name in ("yolox_nano", "rfb320")}


def noise(engine):
    return np.random.default_rng(0).random(engine.inputs[0].shape, np.float32)
