"""Whatever a config or a profile holds, only an EvoError comes out of it."""

import contextlib
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import evo
from tests import nets

pytestmark = pytest.mark.filterwarnings("ignore::evo.EvoWarning")
fuzz = settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])

PROFILE = {
    "name": "STICK",
    "formats": ["FP16", "FP32"],
    "streams": 2,
    "clock_mhz": 5,
    "macs_per_cycle": {"Conv": 1, "default": 1},
    "format_speed": {"FP32": 1},
    "memory_gb_per_s": 1,
    "link_gb_per_s": 1,
    "parallel_share": 1,
    "layer_overhead_us": 1,
    "frame_overhead_ms": 1,
    "fused": ["Relu"],
    "unsupported": ["Mul"],
    "faults": {"fail_after": 9, "hang_after": 9, "recover_after": 1},
}
ENGINE = {
    "model": "m.onnx",
    "devices": "FP32:GPU,CPU",
    "run_mode": "latency",
    "split_at": ["mean"],
    "dispatch": "priority",
    "simulate": "always",
    "backend": "onnxruntime",
    "max_pending": 3,
    "device_timeout": 5,
    "pixel_format": "bgr",
    "calibration": "frames",
    "preprocess": {
        "width": 8,
        "fit": "letterbox",
        "mean": [0, 0, 0],
        "std": 1,
        "pad": 3,
        "scale": 1,
    },
    "postprocess": {"task": "classify", "top": 1, "labels": ["r", "g", "b"]},
}
DETECTOR = {"task": "detect", "decoder": "yolox", "score": 0.1, "iou": 0.5, "classes": ["car", 2]}
CONFIG = {
    "runtime": {"cpu_threads": 1, "profiles": []},
    "engines": {"a": ENGINE, "b": {"model": "m.onnx", "postprocess": DETECTOR}},
}

ODD = [
    "",
    " ",
    "\0",
    "1e999",
    "nan",
    "-1",
    ".",
    "~nobody/x",
    "x" * 5000,
    "\ud800",
    10**400,
    5e-324,
    1e308,
]
VALUES = st.recursive(
    st.sampled_from(ODD)
    | st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text("aA0.,:- é"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)
SCRAPS = st.binary(max_size=3) | st.sampled_from(
    b"&a |*a|<<: |!!set |!!binary |!!timestamp |!!float |!!python/name:os |2026-13-45|2026-01-01|"
    b'? |[|{|"|\n|\t|\\u|0x|\xff\xfe'.split(b"|")
)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return nets.colours(tmp_path_factory.mktemp("fuzz") / "m.onnx").parent


def open_config(path):
    with contextlib.suppress(evo.EvoError), evo.load_config(path) as engines:
        assert all(isinstance(engine, evo.Engine) for engine in engines.values())


def open_profile(path):
    with contextlib.suppress(evo.EvoError):
        estimate = evo.estimate(
            path.with_name("m.onnx"), "FP16:STICK", evo.Runtime(profiles=[path])
        )
        assert 0 <= estimate.seconds < float("inf")
        assert str(estimate)


@pytest.mark.slow
@pytest.mark.parametrize(("document", "read"), [(CONFIG, open_config), (PROFILE, open_profile)])
@settings(fuzz, max_examples=700)
@given(data=st.data())
def test_any_value_in_any_place(folder, document, read, data):
    place = data.draw(st.sampled_from(list(places(document))))
    (path := folder / "fuzz.json").write_text(
        json.dumps(replaced(document, place, data.draw(VALUES)))
    )
    read(path)


SAMPLES = Path(__file__).parents[1] / "samples"
TEXTS = {
    "config.yaml": (yaml.safe_dump(CONFIG), open_config),
    "config.json": (json.dumps(CONFIG), open_config),
    "config.toml": (
        '[engines.a]\nmodel = "m.onnx"\npreprocess = { mean = [0, 0, 0] }\n',
        open_config,
    ),
    "profile.yaml": (yaml.safe_dump(PROFILE), open_profile),
    "profile.toml": ((SAMPLES / "accelerator.toml").read_text(), open_profile),
}


@pytest.mark.parametrize("name", TEXTS)
@fuzz
@given(
    edits=st.lists(
        st.tuples(st.integers(0, 999), st.integers(0, 8), SCRAPS), min_size=1, max_size=3
    )
)
def test_any_damage_to_the_text(folder, name, edits):
    text, read = TEXTS[name]
    content = bytearray(text.encode())
    for start, length, scrap in edits:
        content[start % len(content) : start % len(content) + length] = scrap
    (folder / name).write_bytes(content)
    read(folder / name)
