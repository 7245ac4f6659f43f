"""A server's model is compared with the local one, and its replies are not trusted."""

import gzip
import json
import tracemalloc

import pytest

import evo
from tests import nets
from tests.backends.remote.scripted import TENSOR, binary_reply, output, reply
from tests.nets import floats

TWO = floats(2).tobytes()
HUGE = {"binary_data_size": 2**40}
INVALID = {
    "html": (reply(b"<html>"), "not JSON"),
    "deep": (reply(b"[" * 100_000), "not JSON"),
    "list": (reply(b"[]"), "not a JSON object"),
    "no outputs": (reply({"outputs": [1]}), "no list of outputs"),
    "name": (reply(output(name=["z"])), "its outputs are"),
    "twice": (reply({"outputs": output()["outputs"] * 2}), "its outputs are"),
    "type": (reply(output(datatype="FP64")), r"FP64 \[1\] for the output y float32"),
    "rank": (reply(output(shape=[1, 1, 1])), "for the output y"),
    "negative": (reply(output(shape=[-1])), "for the output y"),
    "count": (reply(output(data=[1, 2])), "not 1 values"),
    "text": (reply(output(data=["2"])), "not 1 values"),
    "overflow": (reply(output(data=[1e300])), "not 1 values"),
    "huge": (binary_reply(b"", 2**32, [2**30]), "the limit for a tensor"),
    "short": (binary_reply(TWO, 2**30, [2**28]), "shorter than the sizes"),
    "size": (binary_reply(TWO, 8, [1]), "not 1 values"),
    "long": (binary_reply(TWO * 2, 4, [1]), "more bytes follow"),
    "further": (
        reply({"outputs": [*output()["outputs"], {"name": "z", "parameters": HUGE}]}),
        "its output z has",
    ),
    "header": (reply(b"{}", Inference_Header_Content_Length=2**40), "not a number of at most"),
    "length": (reply(b"{}", Content_Length=2**40), "longer than the limit"),
    "gzip": (reply(gzip.compress(bytes(2**24)), Content_Encoding="gzip"), "compressed"),
}


@pytest.mark.parametrize("fault", INVALID)
def test_an_invalid_reply_is_the_devices_failure_and_takes_little_memory(
    server, open_engine, fault
):
    answer, cause = INVALID[fault]
    server.script.append(answer)
    with open_engine() as engine:
        tracemalloc.start()
        try:
            with pytest.raises(evo.DeviceError, match=f"sent an invalid reply: .*{cause}"):
                engine.infer(floats(1))
            assert tracemalloc.get_traced_memory()[1] < 2**22
        finally:
            tracemalloc.stop()
        assert engine.infer(floats(3)).outputs["y"] == [6]


@pytest.mark.parametrize("start", [b"", b"-1\r\n", b"ffffffffffff\r\n"])
def test_an_endless_reply_is_cut_off(server, open_engine, start):
    def endless(handler):
        encoding = "chunked" if start else None
        handler.wfile.write(reply(start, Content_Length=None, Transfer_Encoding=encoding))
        while True:
            handler.wfile.write(b" " * 2**16)

    server.script.append(endless)
    with open_engine() as engine, pytest.raises(evo.DeviceError, match=r"limit|not answering"):
        engine.infer(floats(1))


def test_a_chunked_binary_reply_gives_an_array_of_the_callers_own(server, open_engine):
    text = json.dumps(output(parameters={"binary_data_size": 4})).encode()
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (text, TWO[:1], TWO[1:], b""))
    headers = {"Transfer_Encoding": "chunked", "Inference_Header_Content_Length": len(text)}
    server.script.append(reply(chunks, Content_Length=None, **headers))
    with open_engine() as engine:
        y = engine.infer(floats(1)).outputs["y"]
        engine.infer(floats(5))
    assert y == [2] and y.flags.writeable and len(server.connections) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": [{"name": "image", **TENSOR}]}, r"inputs are \['image'\] there, and \['x'\]"),
        ({"inputs": [{"name": name, **TENSOR} for name in "xw"]}, "its inputs are"),
        ({"inputs": [{**TENSOR, "name": "x", "shape": [4]}]}, r"is FP32 \[4\] there"),
        ({"outputs": [{**TENSOR, "name": "y", "datatype": "FP16"}]}, "output y .* is FP16"),
        ({"outputs": [{**TENSOR, "name": "y", "shape": [-1, 2]}]}, "output y"),
        ({"outputs": 3}, "no list of outputs"),
    ],
)
def test_another_model_is_refused_at_opening(server, open_engine, fields, cause):
    server.describe(**fields)
    with pytest.raises(evo.ModelError, match=cause):
        open_engine("FP32:CPU,EDGE")


def test_a_server_may_have_more_outputs(server, open_engine):
    server.describe(outputs=[{"name": name, **TENSOR} for name in "zy"])
    with open_engine() as engine:
        assert list(engine.infer(floats(1)).outputs) == ["y"]


def test_the_model_is_checked_again_after_a_failure(server, open_engine):
    with open_engine() as engine:
        server.script.append(reply({}, 502))
        server.describe(inputs=[{"name": "image", **TENSOR}])
        for cause in "answered 502", "its inputs are":
            with pytest.raises(evo.DeviceError, match=cause):
                engine.infer(floats(1))
    assert server.inferences() == 1


def test_strings_are_refused(open_engine, tmp_path):
    with pytest.raises(evo.ModelError, match="EDGE cannot carry the tensor x"):
        open_engine(model=nets.identity(tmp_path / "text.onnx", [1], "string"))
