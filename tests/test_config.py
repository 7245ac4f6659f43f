import json
import shutil
import tomllib

import numpy as np
import pytest
import yaml

import evo

TOML = """
[runtime]
cpu_threads = 1

[engines.paint]
model = "modèles/colours.onnx"
devices = " FP16:GPU,CPU "
run_mode = "throughput\\n"
max_pending = "5"
pixel_format = "rgb"
preprocess = { scale = 1, mean = ["0", 0, 0] }
postprocess = { task = "classify", top = 1, labels = ["a", "007", "c"] }
"""
DOCUMENT = tomllib.loads(TOML)
TEXTS = {"toml": TOML, "json": json.dumps(DOCUMENT, indent=1), "yaml": yaml.dump(DOCUMENT)}


@pytest.fixture
def folder(tmp_path, colours):
    (tmp_path / "modèles").mkdir()
    shutil.copy(colours, tmp_path / "modèles")
    return tmp_path


def test_line_ends_of_any_kind_are_read_and_a_pasted_space_is_named(folder):
    (path := folder / "evo.toml").write_text(TOML, "utf-8", newline="\r")
    evo.load_config(path).close()
    path.write_text(TOML.replace("= 1", "=\xa01"), "utf-16")
    with pytest.raises(evo.ConfigError, match="Line 3 has a no-break space"):
        evo.load_config(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", TEXTS)
def test_every_spelling_gives_the_same_engine(folder, kind, encoding):
    (path := folder / f"evo.{kind}").write_text(TEXTS[kind], encoding, newline="\r\n")
    with evo.load_config(path) as engines:
        assert list(engines) == ["paint"]
        plan = engines["paint"].plan
        assert (plan.format, plan.mode, plan.cpu_threads, plan.max_pending) == (
            "FP16",
            "throughput",
            1,
            5,
        )
        green = np.full((2, 2, 3), (0, 255, 0), np.uint8)
        assert engines["paint"].infer(green).value == [(1, "007", 1.0)]
    with pytest.raises(evo.EngineClosedError):
        engines["paint"].infer(green)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("devices", "device", "engine 'paint': unknown key 'device'; did you mean 'devices'?"),
        ("FP16:GPU", "FP32:MYRIAD", "engine 'paint': devices: MYRIAD does not support FP32"),
        ("throughput", "fast", "engine 'paint': run_mode: Expected a mode"),
        ("colours.onnx", "gone.onnx", "engine 'paint': model: The model "),
        ('"5"', "true", "engine 'paint': max_pending must be a whole number"),
        (
            "scale",
            "scael",
            "engine 'paint': preprocess: unknown key 'scael'; did you mean 'scale'?",
        ),
        ("top = 1", "top = 0", "engine 'paint': postprocess: top must be"),
        (
            "classify",
            "clasify",
            "engine 'paint': postprocess: unknown task 'clasify'; did you mean",
        ),
        ("model =", "# model =", "engine 'paint': the key 'model' is missing"),
        ("engines.", "engine.", "unknown key 'engine'; did you mean 'engines'?"),
        ("cpu_threads = 1", "cpu_threads = -1", "runtime: cpu_threads must be"),
    ],
)
def test_an_error_names_the_file_the_engine_and_the_key(folder, old, new, message):
    (path := folder / "evo.toml").write_text(TOML.replace(old, new), "utf-8")
    with pytest.raises(evo.ConfigError) as caught:
        evo.load_config(path)
    assert str(caught.value).startswith(f"{path}: {message}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"[engines", "not valid TOML"),
        ("a.toml", b"# caf\xe9", "save it as UTF-8"),
        ("a.yaml", b"", "'engines' is missing"),
        ("a.yaml", b"engines: {a: {model: x}, a: {model: y}}", "'a' is given twice"),
        ("a.json", b'{"engines": {}, "engines": {}}', "given twice"),
        ("a.yaml", b"engines: &loop [*loop]", "nests deeper than"),
        ("a.ini", b"", "unknown file type"),
        ("a.toml", None, "No such file"),
    ],
)
def test_an_unreadable_file(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(evo.ConfigError, match=f"{name}.*{message}"):
        evo.load_config(tmp_path / name)


def test_a_failure_closes_the_engines_already_opened(folder, four_cores):
    text = TOML.replace("throughput", "latency:cpu_threads(2)") + '[engines.b]\nmodel = "gone.onnx"'
    (folder / "evo.toml").write_text(text, "utf-8")
    runtime = evo.Runtime()
    with pytest.raises(evo.ConfigError, match="engine 'b'"):
        evo.load_config(folder / "evo.toml", runtime)
    assert runtime.cpu_threads == 4
