"""Paths that are not UTF-8, which Linux allows and onnxruntime does not."""

import os
import sys

import numpy as np
import onnx
import pytest

import evo
from evo.backends.onnxruntime.options import cpu_session
from evo.models.model import open_model
from tests import nets
from tests.programs import evo_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
LATIN = b"caf\xe9".decode(errors="surrogateescape")


@pytest.fixture
def model(tmp_path):
    """A model whose folder, name and external data are all named in Latin-1."""
    graph = nets.parse("g (float[1] x) => (float[999] y) { y = Mul(x, w) }", w=nets.noise(999))
    onnx.save(graph, tmp_path / "m.onnx", save_as_external_data=True, location="cafe.data")
    (folder := tmp_path / LATIN).mkdir()
    (tmp_path / "cafe.data").rename(folder / f"{LATIN}.data")
    data = (tmp_path / "m.onnx").read_bytes().replace(b"cafe", os.fsencode(LATIN))
    (folder / f"{LATIN}.onnx").write_bytes(data)
    return folder / f"{LATIN}.onnx"


def test_a_cache_there_is_refused_with_the_fix(tmp_path, monkeypatch, double):
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / LATIN))
    with pytest.raises(evo.ConfigError, match=r"not UTF-8.*Set EVO_CACHE_DIR"):
        evo.Engine(double)
    assert not (tmp_path / LATIN).exists()


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_a_model_there_runs(model, backend):
    with evo.Engine(model, backend=backend) as engine:
        np.testing.assert_array_equal(engine.infer(nets.floats(1)).outputs["y"], nets.noise(999))


def test_onnxruntime_loads_the_copy_of_a_model_from_there(tmp_path):
    path = nets.double(tmp_path / "m.onnx").rename(tmp_path / f"{LATIN}.onnx")
    session = cpu_session(open_model(path).copy_to(tmp_path / "copy"), None)
    assert session.run(None, {"x": nets.floats(2)})[0].tolist() == [4]


def test_a_model_is_converted_from_there_to_there(model):
    output = model.with_name(f"{LATIN}-half.onnx")
    done = evo_command("convert", model, "FP16", output)
    assert done.returncode == 0, done.stderr
    assert open_model(output).metadata["evo.format"] == "FP16"
