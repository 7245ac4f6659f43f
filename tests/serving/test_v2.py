"""The Open Inference Protocol, mostly through Triton's own client."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import evo
from evo._util import wire_tensors
from tests import nets
from tests.fakes import HANG, until
from tests.serving.servers import FixedEngines, serving

TYPES = {
    "bool": np.array([[True, False, True]]),
    **{
        name: np.array([[np.iinfo(name).min, 1, np.iinfo(name).max]], name)
        for name in (f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
    },
    "float16": np.array([[0.1, -np.inf, 65504]], np.float16),
    "float": np.array([[0.1, np.nan, np.inf]], np.float32),
    "double": np.array([[0.1, -0.0, 1e300]]),
    "string": np.array([["", "ca\N{LATIN SMALL LETTER T WITH CARON}", '"<b>\n']], object),
}
PAIR = """g (float[n,2] a, int64[1] index) => (float[n,2] negated, float[1,2] row) {
    negated = Neg(a) row = Gather(a, index) }"""
LENGTH = "Inference-Header-Content-Length"


def refuse(outputs, context):
    raise AssertionError("/v2 runs no postprocess")


@pytest.fixture
def serve(tmp_path):
    """Serves a model, given in ONNX's text syntax, as "m". Returns the server and a client."""
    with contextlib.ExitStack() as stack:

        def start(text=PAIR):
            model = nets.save(tmp_path / "m.onnx", text)
            engine = evo.Engine(model, backend="onnxruntime", postprocess=refuse)
            server = stack.enter_context(serving({"m": stack.enter_context(engine)}))
            return server, stack.enter_context(triton.InferenceServerClient(server.address))

        yield start


def tensor(name, array, binary=True):
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary)


def pair_request(**changes):
    a = {"name": "a", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]} | changes
    return {"inputs": [a, {"name": "index", "datatype": "INT64", "shape": [1], "data": [1]}]}


def test_health_and_metadata(serve):
    _, client = serve()
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("m") and client.is_model_ready("m", "1")
    assert not client.is_model_ready("m", "2") and not client.is_model_ready("other")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    described = client.get_model_metadata("m")
    assert described == client.get_model_metadata("m", "1")
    assert described["inputs"] == [
        {"name": "a", "datatype": "FP32", "shape": [-1, 2]},
        {"name": "index", "datatype": "INT64", "shape": [1]},
    ]
    with pytest.raises(InferenceServerException, match="unknown engine 'mm'; did you mean 'm'"):
        client.get_model_metadata("mm")


def test_any_name_can_be_reached(double):
    name = "site/caf\xe9 <b>"
    with (
        evo.Engine(double, backend="onnxruntime") as engine,
        serving({name: engine}) as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        for version in ("", "1"):
            assert client.is_model_ready(name, version)
            assert client.get_model_metadata(name, version)["name"] == name
            assert client.infer(name, [tensor("x", nets.floats(1))], version).as_numpy("y") == 2
        with pytest.raises(InferenceServerException, match="no route"):
            client.get_model_config(name)
        assert server.request("HEAD", "/v2/health/live").status == 200


def test_a_draining_server_is_live_but_not_ready():
    provider = FixedEngines({})
    provider.ready = False
    with serving(provider) as server, triton.InferenceServerClient(server.address) as client:
        assert client.is_server_live() and not client.is_server_ready()


def test_an_engine_whose_devices_all_fail_is_not_ready_until_one_answers(rig):
    engines = {"bad": rig.engine("FP32:GPU"), "good": rig.engine()}
    with serving(engines) as server, triton.InferenceServerClient(server.address) as client:
        frame = engines["bad"].submit(nets.floats(1))
        rig.gpu.next().fail()
        assert isinstance(frame.exception(HANG), evo.DeviceError)
        probe = rig.gpu.next()
        assert [client.is_model_ready(name) for name in engines] == [False, True]
        assert client.is_server_live() and not client.is_server_ready()
        probe.finish()
        until(client.is_server_ready)
        assert client.is_model_ready("bad")


@pytest.mark.parametrize("kind", TYPES)
def test_every_datatype_survives_both_forms(serve, kind):
    _, client = serve(f"g ({kind}[1,n] x) => ({kind}[1,n] y) {{ y = Identity(x) }}")
    for x in (TYPES[kind], TYPES[kind][:, :0]):
        for binary in (True, False):
            wanted = [triton.InferRequestedOutput("y", binary)]
            y = client.infer("m", [tensor("x", x, binary)], outputs=wanted).as_numpy("y")
            if kind == "string" and binary:
                y = np.array([text.decode() for text in y.flat], object).reshape(y.shape)
            assert y.dtype == x.dtype
            np.testing.assert_array_equal(y, x)


def test_bfloat16_is_read_and_written():
    [dtype] = [dtype for dtype, name in wire_tensors.DATATYPES.items() if name == "BF16"]
    x = wire_tensors.from_json("x", [1, -2.5], (2,), dtype)
    assert wire_tensors.to_binary(x) == b"\x80\x3f\x20\xc0"
    same = wire_tensors.from_binary("x", memoryview(b"\x80\x3f\x20\xc0"), (2,), dtype)
    assert json.loads(wire_tensors.to_json(same)) == [1, -2.5]
    with pytest.raises(evo.FrameError, match="outside the range of BF16"):
        wire_tensors.from_json("x", [1e300], (1,), dtype)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_mixed_forms_with_an_id_and_chosen_outputs(serve, compression):
    _, client = serve()
    a = nets.noise(200_000, 2)  # several pieces, each way
    result = client.infer(
        "m",
        [tensor("index", np.array([7]), binary=False), tensor("a", a)],
        model_version="1",
        outputs=[triton.InferRequestedOutput("row", False), triton.InferRequestedOutput("negated")],
        request_id='"\r\n<i>',
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    reply = result.get_response()
    assert (reply["id"], reply["model_name"]) == ('"\r\n<i>', "m")
    assert [output["name"] for output in reply["outputs"]] == ["row", "negated"]
    np.testing.assert_array_equal(result.as_numpy("negated"), -a)
    np.testing.assert_array_equal(result.as_numpy("row"), a[7:8])


def test_large_json_is_exact(serve):
    _, client = serve()
    a = nets.noise(40_000, 2)
    inputs = [tensor("a", a, False), tensor("index", np.array([0]), False)]
    result = client.infer("m", inputs, outputs=[triton.InferRequestedOutput("negated", False)])
    np.testing.assert_array_equal(result.as_numpy("negated"), -a)
    assert result.as_numpy("row") is None


def test_nested_json_and_a_byte_order_mark_change_nothing(serve):
    server, _ = serve()
    flat = server.post("/v2/models/m/infer", pair_request()).json()
    assert flat["outputs"][1] == {
        "name": "row",
        "datatype": "FP32",
        "shape": [1, 2],
        "data": [3, 4],
    }
    assert "id" not in flat
    nested = json.dumps(pair_request(data=[[1, 2], [3, 4]]))
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert server.post("/v2/models/m/infer", nested.encode(encoding)).json() == flat


def test_scalars(serve):
    server, _ = serve("g (float x) => (float y) { y = Neg(x) }")
    for data in (2, [2]):
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [], "data": data}]}
        [y] = server.post("/v2/models/m/infer", body).json()["outputs"]
        assert (y["shape"], y["data"]) == ([], [-2])


def test_bad_requests_name_their_cause(serve):
    server, _ = serve()
    good = pair_request()
    a, index = good["inputs"]
    binary = pair_request(data=None, parameters={"binary_data_size": 16})
    cases = [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]," * 500_001, "more than 500,000 opening brackets"),
        ("[]", "must be an object"),
        ({}, "lacks the field 'inputs'"),
        ({"inputs": [a]}, "lacks the model's input index"),
        ({"inputs": [a, a]}, "input 'a' twice"),
        ({"inputs": [a, index | {"data": [0.5]}]}, "must hold whole numbers, not 0.5"),
        ({"inputs": [a, index | {"data": [2**63]}]}, "outside the range of INT64"),
        ({"inputs": [a, index | {"data": [9]}]}, "out of data bounds"),
        (good | {"id": 1}, "id is invalid"),
        (good | {"outputs": [{"name": "rows"}]}, "did you mean 'row'"),
        (good | {"outputs": [{"name": "row"}] * 2}, "output 'row' twice"),
        (good | {"outputs": [{"name": "row", "parameters": {"classification": 2}}]}, "lacks"),
        (pair_request(name="\ud800"), "input"),
        (pair_request(datatype="FP64"), "must have datatype FP32, not 'FP64'"),
        (pair_request(shape=[1, 4]), "must have shape [-1, 2], not [1, 4]"),
        (pair_request(shape=[-1, 2]), "inputs.0.shape.0 is invalid"),
        (pair_request(shape=[2**60, 2]), "has 4 values"),
        (pair_request(data=[[1, 2], [3]]), "depth 2 must have 2 items"),
        (pair_request(data=[1, 2, 3, [4]]), "must hold numbers, not a list"),
        (pair_request(data=[1, 2, 3, "4"]), 'must hold numbers, not "4"'),
        (pair_request(data=[1, 2, 3, None]), "not null"),
        (pair_request(data=[1, 2, 3, 1e39]), "outside the range of FP32"),
        (pair_request(data="/etc/passwd"), "must be a list"),
        (pair_request(data=None), "needs one of 'data' and 'binary_data_size'"),
        (binary, "only 0 bytes are left"),
    ]
    for body, cause in cases:
        reply = server.post("/v2/models/m/infer", body)
        assert (reply.status, cause in reply.error) == (400, True), reply.error

    for size, extra, length, cause in [
        (12, 12, None, "has 12 bytes, but FP32 of shape [2, 2] takes 16"),
        (16, 20, None, "4 bytes that no binary_data_size claims"),
        (16, 16, "-1", LENGTH),
        (16, 16, "99999", LENGTH),
    ]:
        text = json.dumps(pair_request(data=None, parameters={"binary_data_size": size})).encode()
        headers = {LENGTH: length or str(len(text))}
        reply = server.post("/v2/models/m/infer", text + bytes(extra), headers)
        assert (reply.status, cause in reply.error) == (400, True), reply.error
    assert server.post("/v2/models/m/infer", good).status == 200


@pytest.mark.parametrize(
    ("dtype", "data", "cause"),
    [
        (bool, b"\2", "0 or 1"),
        (object, b"\5\0\0\0abc", "4-byte length"),
        (object, b"\1\0\0\0\xff", "UTF-8"),
    ],
)
def test_bad_binary_values(dtype, data, cause):
    with pytest.raises(evo.FrameError, match=cause):
        wire_tensors.from_binary("x", memoryview(data), (1,), np.dtype(dtype))


def test_half_a_surrogate_pair_is_not_text():
    with pytest.raises(evo.FrameError, match="UTF-8"):
        wire_tensors.from_json("x", ["\ud800"], (1,), np.dtype(object))


def test_an_output_that_is_no_tensor_can_be_left_out(serve):
    text = "g (float[1] x) => (float[1] y, seq(float[1]) s) { y = Neg(x) s = SequenceConstruct(x) }"
    _, client = serve(text)
    inputs = [tensor("x", nets.floats(1))]
    with pytest.raises(InferenceServerException, match="no datatype for output 's'"):
        client.infer("m", inputs)
    assert client.infer("m", inputs, outputs=[triton.InferRequestedOutput("y")]).as_numpy("y") == -1


def test_the_example_in_the_docs(built_in):
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")
    [code] = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    built_in("resnet18")
    with evo.Engine("resnet18") as engine, serving({"resnet18": engine}) as server:
        names = {}
        exec(code.replace("localhost:8000", server.address), names)
        names["client"].close()
    assert names["scores"].shape == (1, 1000)


def test_a_missing_field_is_named(serve):
    server, _ = serve()
    reply = server.post("/v2/models/m/infer", {"inputs": [{"name": "a", "shape": [1, 2]}]})
    assert (reply.status, reply.error) == (400, "The request lacks the field 'inputs.0.datatype'.")
