"""What Triton, OpenVINO Model Server and MLServer send. test_kserve.py has a real server."""

import json
import socket

import numpy as np
import pytest

import evo
from evo.backends.remote import session
from tests import nets
from tests.backends.remote.scripted import TENSOR, output, reply
from tests.fakes import until
from tests.nets import floats


def answers(engine, *numbers):
    return [engine.infer(floats(number)).outputs["y"].tolist() for number in numbers]


def test_binary_tensors_go_to_a_server_that_does_not_list_them(server, open_engine):
    server.extensions = []
    with open_engine() as engine:
        assert answers(engine, 1, 2) == [[2], [4]]
        server.script.append(reply({"error": "out of memory"}, 500))
        with pytest.raises(evo.DeviceError, match="out of memory"):
            engine.infer(floats(1))
    assert server.encodings() == ["binary"] * 3


def drop(handler):
    handler.connection.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("status", [400, 415, 422, 500, None])
def test_a_server_that_refuses_binary_tensors_gets_json(server, open_engine, caplog, status):
    server.extensions = []
    # A kept connection that is dropped is replaced once.
    refusals = [reply({"detail": "not JSON"}, status)] if status else [drop, drop]
    server.script.extend(refusals)
    with open_engine() as engine:
        assert answers(engine, 1, 2) == [[2], [4]]
        assert engine.stats().devices["EDGE"].errors == 0
    assert server.encodings() == ["binary"] * len(refusals) + ["JSON"] * 2
    assert caplog.text.count("Frames go as JSON") == 1


def test_a_passing_fault_does_not_leave_a_server_on_json(server, open_engine, monkeypatch):
    monkeypatch.setattr(session, "JSON_SPELL_S", 0)
    server.extensions = []
    server.script.append(reply({}, 500))
    with open_engine() as engine:
        assert answers(engine, 1, 2, 3) == [[2], [4], [6]]
    assert server.encodings() == ["binary", "JSON", "binary", "binary"]


def test_both_refusals_are_named(server, open_engine):
    server.extensions = []
    server.script.extend([reply({"error": "no memory"}, 500), reply({"error": "no FP16"}, 400)])
    with open_engine() as engine, pytest.raises(evo.DeviceError, match=r"no memory.*no FP16"):
        engine.infer(floats(1))


@pytest.mark.parametrize("metadata", [{}, {"inputs": [], "outputs": []}, {"inputs": None}])
def test_with_no_tensors_in_the_metadata_replies_are_still_checked(server, open_engine, metadata):
    server.metadata = reply(metadata)
    with open_engine() as engine:
        assert answers(engine, 3) == [[6]]
        server.script.append(reply(output(name="scores")))
        with pytest.raises(evo.DeviceError, match=r"outputs are \['scores'\], not \['y'\]"):
            engine.infer(floats(1))


def test_further_outputs_are_skipped_and_then_asked_for_as_binary(server, open_engine, tmp_path):
    def entry(name, size):
        return {**TENSOR, "name": name, "shape": [1], "parameters": {"binary_data_size": size}}

    large = {**TENSOR, "name": "large", "shape": [2**19], "data": [0.25] * 2**19}
    entries = [entry("before", 100_000), large, entry("y", 4), entry("after", 3)]
    text = json.dumps({"outputs": entries}).encode()
    body = text + bytes(100_000) + floats(7).tobytes() + b"abc"
    server.script.append(reply(body, Inference_Header_Content_Length=len(text)))
    with open_engine(model=nets.identity(tmp_path / "fixed.onnx", [1])) as engine:
        assert engine.infer(floats(1)).outputs == {"y": [7]}
        engine.infer(floats(1))
    assert len(server.connections) == 1
    assert server.documents[-1]["outputs"] == [
        {"name": name, "parameters": {"binary_data": True}}
        for name in ("y", "before", "large", "after")
    ]


@pytest.mark.parametrize(("x", "listed"), [(floats(1, 2, 3), [-1, 1]), (np.array(4, "f"), [1])])
def test_tritons_added_dimension_is_put_on_and_taken_off(server, open_engine, tmp_path, x, listed):
    kind = "float[n]" if x.ndim else "float"
    model = nets.save(tmp_path / "m.onnx", f"g ({kind} x) => ({kind} y) {{ y = Add(x, x) }}")
    tensor = {**TENSOR, "shape": listed}
    server.describe(inputs=[{**tensor, "name": "x"}], outputs=[{**tensor, "name": "y"}])
    with open_engine(model=model) as engine:
        np.testing.assert_array_equal(engine.infer(x).outputs["y"], 2 * x, strict=True)
    assert server.documents[-1]["inputs"][0]["shape"] == [*x.shape, 1]


@pytest.mark.parametrize(
    "text",
    [
        "Request for unknown model: 'm' has no available versions",
        "Request for unknown model: 'm' is not found",
        "Model with requested version is not loaded yet",
    ],
)
def test_a_model_that_is_still_loading_is_used_once_loaded(server, open_engine, tmp_path, text):
    server.metadata = reply({"error": text}, 404)
    with open_engine("FP32:EDGE,CPU", model=nets.identity(tmp_path / "m.onnx", [1])) as engine:
        assert text in str(engine.plan) and "Check the model's name" in str(engine.plan)
        assert engine.infer(floats(1)).device == "CPU"
        server.describe()
        until(lambda: not engine.stats().devices["EDGE"].set_aside)
        assert "EDGE" in {engine.infer(floats(1)).device for _ in range(2)}


def test_a_name_that_the_server_knows_to_be_wrong_is_an_error(server, open_engine):
    server.metadata = reply({"error": "Model with requested name is not found"}, 404)
    with pytest.raises(evo.DeviceError, match="Check the model's name"):
        open_engine("FP32:EDGE,CPU")
