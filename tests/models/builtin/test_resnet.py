import csv

import numpy as np
import pytest
from skimage import data as photos

import evo
from tests.programs import python


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@pytest.mark.slow
def test_logits_and_accuracy_match_pytorch(data, built_in, name):
    with (data / "photos.csv").open() as file:
        rows = list(csv.DictReader(file))
    x = np.sin(0.01 * np.arange(3 * 224 * 224)).astype(np.float32).reshape(1, 3, 224, 224)
    with evo.Engine(built_in(name), run_mode="throughput", postprocess=evo.Classify()) as engine:
        logits = engine.infer(x).outputs["logits"]
        found = [
            r.value[0].class_id for r in engine.map(data / "photos" / row["file"] for row in rows)
        ]
    np.testing.assert_allclose(logits, np.load(data / f"models/{name}.logits.npy"), atol=1e-3)
    assert np.sum(np.not_equal(found, [int(row[name]) for row in rows])) <= 2


@pytest.mark.usefixtures("no_compiling")
def test_a_photo_gets_its_label_on_every_device(built_in):
    settings = {"postprocess": evo.Classify(1), "pixel_format": "rgb"}
    with evo.Engine(built_in("resnet18"), "FP16:GPU,CPU,MYRIAD", **settings) as engine:
        results = [engine.infer(photos.coffee()) for _ in range(3)]
    assert [(r.device, r.simulated, r.value[0].label) for r in results] == [
        ("GPU", True, "espresso"),
        ("CPU", False, "espresso"),
        ("MYRIAD", True, "espresso"),
    ]


@pytest.mark.slow
def test_a_cached_model_opens_without_the_hub_or_the_onnx_package(built_in):
    evo.Engine(built_in("resnet18")).close()
    modules = python("import evo, sys; evo.Engine('resnet18'); print(*sys.modules)").split()
    assert {"onnx", "ml_dtypes", "huggingface_hub", "onnxruntime"} & set(modules) == {"onnxruntime"}
