"""postprocess="auto", on small models with the files that real exports have."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import evo
from evo.engine.engine import engine_core
from evo.frames.recipe import given_fields
from evo.models.describe import describe_model
from evo.models.formats import image_processors
from evo.models.lookup import find_model
from evo.models.resolve import resolve
from evo.models.spec import ModelSpec
from tests import nets

MEANS = """g (float[1,3,8,8] pixel_values) => (float[1,3] logits) {
    logits = ReduceMean<axes=[2,3], keepdims=0>(pixel_values) }"""
CONFIG = {
    "model_type": "vit",
    "architectures": ["ViTForImageClassification"],
    "image_size": 8,
    "id2label": {"0": "rouge", "1": "vert", "2": "bleu"},
}
PROCESSOR = {"image_mean": [0, 0, -4], "image_std": [1, 1, 1], "size": 8}  # so blue always wins
RED = Image.new("RGB", (20, 10), "red")


def export(folder, config=CONFIG, processor=PROCESSOR, name="model.onnx", encoding="utf-8"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for file, content in {"config.json": config, "preprocessor_config.json": processor}.items():
        if content is not None:
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / file).write_text(text, encoding=encoding)
    return nets.save(folder / name, MEANS)


def best(model, **arguments):
    with evo.Engine(model, postprocess="auto", backend="onnxruntime", **arguments) as engine:
        return engine.infer(RED).value[0].label


def described(path):
    return describe_model(path, find_model(path))


@pytest.mark.parametrize(
    ("name", "encoding"), [("model.onnx", "utf-8-sig"), ("onnx/model.onnx", "utf-16")]
)
def test_the_labels_and_the_recipe_come_from_hugging_faces_files(tmp_path, name, encoding):
    model = export(tmp_path, name=name, encoding=encoding)
    assert best(model) == "bleu"
    assert best(model, preprocess=evo.Preprocess(mean=0)) == "rouge"


def test_the_files_are_read_for_a_named_task_too(tmp_path):
    arguments = {"preprocess": evo.Preprocess(), "postprocess": evo.Classify()}
    with evo.Engine(export(tmp_path), backend="onnxruntime", **arguments) as engine:
        assert engine.infer(RED).value[0].label == "bleu"


@pytest.mark.parametrize(
    "config", [None, "// notes", "[1]", {"port": 80}, {"model_type": "bert", "vocab_size": 9}]
)
def test_an_unrelated_config_is_ignored_and_nothing_is_guessed(tmp_path, config):
    with pytest.raises(evo.ConfigError, match=r"does not say what its task is.*postprocess="):
        best(export(tmp_path, config, processor=None))


@pytest.mark.parametrize(
    ("config", "processor", "message"),
    [
        (CONFIG, None, "Pass preprocess="),
        (CONFIG, "{", "preprocessor_config.json is not valid JSON"),
        (CONFIG, {"size": "big"}, "missing or malformed"),
        (CONFIG, {"image_processor_type": "LevitImageProcessor"}, "LevitImageProcessor"),
        (CONFIG | {"architectures": ["ViTForMaskedImageModeling"]}, PROCESSOR, "no task for ViT"),
        (CONFIG | {"id2label": {"999999999": "a"}}, PROCESSOR, "class outside"),
    ],
)
def test_files_that_do_not_settle_it_are_named(tmp_path, config, processor, message):
    with pytest.raises(evo.EvoError, match=message):
        best(export(tmp_path, config, processor))


@pytest.mark.parametrize(
    ("kind", "stated", "expected"),
    [
        ("ViTFeatureExtractor", {"size": 224}, {"fit": "stretch", "width": 224, "mean": 0.5}),
        ("ConvNextFeatureExtractor", {"size": 224, "crop_pct": 0.9}, {"crop_fraction": 0.9}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}, {"fit": "stretch"}),
        ("CLIPImageProcessor", {"size": 224, "crop_size": 224}, {"crop_fraction": 1}),
        (
            "BitImageProcessor",
            {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}},
            {"crop_fraction": 0.875, "height": 224, "interpolation": "cubic-antialias"},
        ),
        ("DetrFeatureExtractor", {"size": 800}, {"short_side": 800, "long_side": 1333}),
        ("RTDetrImageProcessorFast", {"size": [480, 640]}, {"width": 640, "mean": 0, "std": 1}),
        ("SegformerImageProcessor", {"size": 512, "do_rescale": False}, {"scale": 1}),
        (
            "DPTImageProcessor",
            {"size": 518, "keep_aspect_ratio": True, "ensure_multiple_of": 14},
            {"fit": "nearest-side", "short_side": 518, "multiple_of": 14},
        ),
    ],
)
def test_each_processor_becomes_its_recipe(kind, stated, expected):
    recipe = image_processors.processor_recipe(
        {"image_processor_type": kind, **stated}, "any", None
    )
    assert expected.items() <= given_fields(recipe).items()


@pytest.mark.parametrize(
    ("model_type", "architecture", "task"),
    [
        ("detr", "DetrForObjectDetection", "detect"),
        ("segformer", "SegformerForSemanticSegmentation", "pixel-map"),
        ("dpt", "DPTForDepthEstimation", "pixel-map"),
        ("dinov2", "Dinov2Model", "embed"),
    ],
)
def test_the_architecture_names_the_task(tmp_path, model_type, architecture, task):
    config = CONFIG | {"model_type": model_type, "architectures": [architecture]}
    assert described(export(tmp_path, config)).task["task"] == task


def test_timms_config_holds_the_recipe(tmp_path):
    settings = {"input_size": [3, 8, 8], "interpolation": "bicubic", "crop_pct": 0.9}
    settings |= {"mean": [0, -4, 0], "std": [1, 1, 1]}
    config = {"num_classes": 3, "label_names": ["r", "g", "b"], "pretrained_cfg": settings}
    model = export(tmp_path, config, processor=None)
    assert best(model) == "g"
    assert described(model).recipe.crop_fraction == 0.9


def test_ultralytics_metadata_names_the_task(tmp_path):
    metadata = {"names": "{0: 'r', 1: 'g', 2: 'b'}", "imgsz": "[8, 8]"}

    def save(**entries):
        return nets.save(tmp_path / "m.onnx", MEANS, metadata | entries)

    assert best(save(task="classify")) == "r"
    rt_detr = described(save(task="detect", description="Ultralytics rt-detr-l model"))
    assert (rt_detr.task["decoder"], rt_detr.recipe.fit) == ("detr", "stretch")
    yolo = described(save(task="detect", description="YOLO11n model trained on /rtdetr/a.yaml"))
    assert yolo.task["decoder"] == "yolov8"
    with pytest.raises(evo.ConfigError, match="no task for 'flow' models"):
        best(save(task="flow"))


@pytest.mark.parametrize(
    ("name", "task"),
    [("yolov8n_320", "Detect"), ("yolov8n-seg_320", "Segment"), ("yolo11n-pose", "Pose")],
)
def test_real_ultralytics_exports(data, name, task):
    path = data / f"models/{name}.onnx"
    with evo.Engine(path, postprocess="auto", backend="onnxruntime") as engine:
        assert type(engine_core(engine).processors.postprocess) is getattr(evo, task)
        scenes = sorted((data / "scenes").iterdir())[:4]
        assert "person" in {found.label for result in engine.map(scenes) for found in result.value}


@pytest.mark.filterwarnings("ignore:Without sample frames")
def test_a_converted_file_remembers_its_task_labels_and_recipe(tmp_path):
    evo.convert(export(tmp_path / "hub"), "FP16", tmp_path / "a.onnx", postprocess="auto")
    assert best(tmp_path / "a.onnx") == "bleu"
    (tmp_path / "labels.txt").write_text("x\ny\nz\n")
    task = evo.Classify(labels=tmp_path / "labels.txt")
    original = tmp_path / "hub/model.onnx"
    evo.convert(original, "FP16", tmp_path / "b.onnx", None, evo.Preprocess(mean=0), task)
    (tmp_path / "labels.txt").unlink()
    assert best(tmp_path / "b.onnx") == "x"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"task": "own_task:Own"}, "not one of this Evo's own tasks"),
        ({"task": "classify", "labels": "labels.txt"}, "labels are not a list"),
        ({"task": "classify", "depth": 1}, "depth does not apply to Classify"),
    ],
)
def test_a_stored_task_names_no_module_and_no_path(tmp_path, fields, message):
    metadata = {"evo.task": json.dumps({"version": 1, "fields": fields})}
    with pytest.raises(evo.EvoError, match=message):
        best(nets.save(tmp_path / "m.onnx", MEANS, metadata))


@pytest.mark.filterwarnings("ignore::evo.EvoWarning")
def test_a_quantised_model_defaults_to_i8_in_code_and_in_a_config(tmp_path):
    frames = nets.feeds(100, 1, 3, 32, 32)
    path = tmp_path / "i8.onnx"
    evo.convert(nets.convnet(tmp_path / "m.onnx"), "I8", path, frames, tolerance=0.5)
    assert "evo.task" not in {entry.key for entry in onnx.load(path).metadata_props}
    (tmp_path / "evo.toml").write_text('[engines.a]\nmodel = "i8.onnx"')
    with evo.Engine(path) as engine, evo.load_config(tmp_path / "evo.toml") as engines:
        assert engine.plan.format == engines["a"].plan.format == "I8"
        assert all(np.isfinite(row).all() for row in engine.infer(frames[0]).outputs.values())
    with pytest.raises(evo.ModelError, match="Use I8"):
        evo.Engine(path, "FP32:CPU")


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"image_processor_type": "ViTImageProcessorWithBlur"}, "ViTImageProcessorWithBlur"),
        ({"do_blur": False}, "do_blur = False"),
        ({"auto_map": {"AutoImageProcessor": "own.Own"}}, "auto_map"),
        ({"pad_size": {"height": 9, "width": 9}}, "pad_size"),
        ({"size": {"max_height": 8, "max_width": 8}}, "max_height"),
        ({"do_center_crop": True, "crop_size": 16}, "cannot crop 16x16"),
        (
            {"image_processor_type": "SegformerImageProcessor", "do_center_crop": True},
            "center_crop",
        ),
        ({"image_processor_type": "DPTImageProcessor", "do_pad": True, "size_divisor": 3}, "pad"),
    ],
)
def test_a_step_that_is_not_understood_needs_the_fit_and_the_pixel_values(
    tmp_path, stated, message
):
    model = export(tmp_path, processor=PROCESSOR | stated)
    for partial in None, evo.Preprocess(fit="stretch"), evo.Preprocess(mean=0, std=1):
        with pytest.raises(evo.ConfigError, match=f"{message}.*State the fit"):
            best(model, preprocess=partial)
    assert best(model, preprocess=evo.Preprocess(fit="stretch", mean=0, std=1)) == "rouge"


def test_a_combined_processor_comes_before_the_image_processors_own_file(tmp_path):
    model, combined = export(tmp_path), tmp_path / "processor_config.json"
    combined.write_text(json.dumps({"processor_class": "CLIPProcessor"}))
    assert best(model) == "bleu"
    combined.write_text(json.dumps({"image_processor": PROCESSOR | {"image_mean": [0, -4, 0]}}))
    assert best(model) == "vert"


def test_the_config_says_how_many_channels_a_free_axis_has(tmp_path):
    export(tmp_path, CONFIG | {"num_channels": 1}, {"size": 8})
    model = nets.identity(tmp_path / "model.onnx", "nchw")
    with evo.Engine(model, backend="onnxruntime") as engine:
        assert engine.infer(RED).outputs["y"].shape == (1, 1, 8, 8)


@pytest.mark.parametrize("wrapper", [{}, {"pretrained_cfg": {"num_classes": 3}}])
@pytest.mark.parametrize(
    ("problem", "score", "measure"),
    [("regression", 4, None), ("multi_label_classification", 0.982, "top-1 agreement")],
)
def test_the_problem_type_chooses_the_activation(tmp_path, wrapper, problem, score, measure):
    model = export(tmp_path, CONFIG | wrapper | {"problem_type": problem})
    recipe = evo.Preprocess(fit="stretch", mean=(0, 0, -4), std=1)
    with evo.Engine(model, preprocess=recipe, postprocess=evo.Classify(top=1)) as engine:
        assert engine.infer(RED).value == [(2, "bleu", pytest.approx(score, abs=0.001))]
    resolved = resolve(ModelSpec(model, recipe, evo.Classify()))
    assert resolved.postprocess.agreement_measure == measure


def test_tokens_that_evo_cannot_pool_as_their_library_does_are_refused(tmp_path):
    config = CONFIG | {"model_type": "beit", "architectures": ["BeitModel"]}
    export(tmp_path, config)
    text = """g (float[1,3,8,8] x) => (float[1,3,8] last_hidden_state) {
        last_hidden_state = ReduceMean<axes=[2], keepdims=0>(x) }"""
    model = nets.save(tmp_path / "model.onnx", text)
    with pytest.raises(evo.ConfigError, match=r"pooler_output.*pooling='mean'"):
        evo.Engine(model, postprocess=evo.Embed())
    with evo.Engine(model, postprocess=evo.Embed(normalize=False, pooling="mean")) as engine:
        np.testing.assert_allclose(engine.infer(RED).value, [5 / 3] * 8, rtol=1e-6)


def test_metric_depth_is_not_clipped_as_a_matte(tmp_path):
    text = """g (float[1,3,8,8] x) => (float[1,8,8] output) <float most = {20}> {
        grey = ReduceMean<axes=[1], keepdims=0>(x)
        share = Sigmoid(grey)
        output = Mul(share, most) }"""
    model, black = nets.save(tmp_path / "m.onnx", text), Image.new("RGB", (8, 8))
    with (
        evo.Engine(model, preprocess=evo.Preprocess(), postprocess=evo.PixelMap()) as engine,
        pytest.raises(evo.FrameError, match=r"reaches 10.*kind='depth'"),
    ):
        engine.infer(black)
    config = CONFIG | {"architectures": ["DepthAnythingForDepthEstimation"]}
    export(tmp_path, config, PROCESSOR | {"image_mean": 0})
    with evo.Engine(model, postprocess="auto") as engine:
        np.testing.assert_allclose(engine.infer(black).value, 10)


@pytest.mark.parametrize(
    ("task", "size", "fit"),
    [
        ("classify", "[8, 8]", "center-crop"),
        ("classify", "[8, 16]", "stretch"),
        ("depth", "[8, 8]", "stretch"),
        ("semantic", "[8, 8]", "letterbox"),
    ],
)
def test_ultralytics_fits_the_picture_by_task(tmp_path, task, size, fit):
    model = nets.save(tmp_path / "m.onnx", MEANS, {"task": task, "imgsz": size})
    assert described(model).recipe.fit == fit


def test_a_semantic_export_of_one_class_has_a_background(tmp_path):
    text = """g (float[1,3,8,8] x) => (uint8[1,8,8] output0) {
        red = ReduceMax<axes=[1], keepdims=0>(x)
        rounded = Round(red)
        output0 = Cast<to=2>(rounded) }"""
    metadata = {"task": "semantic", "imgsz": "[8, 8]", "names": "{0: 'road'}"}
    task = resolve(ModelSpec(nets.save(tmp_path / "m.onnx", text, metadata), None, evo.PixelMap()))
    with evo.Engine(tmp_path / "m.onnx", postprocess="auto") as engine:
        record = task.postprocess.to_json(engine.infer(RED).value)
    assert record["classes"] == [{"class_id": 1, "label": "road", "share": 1}]
