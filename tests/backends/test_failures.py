"""Only a fault of the input is a FrameError. Every allocation here really fails."""

import sys

import numpy as np
import pytest

import evo
from evo.backends.accelerator import Accelerator
from evo.backends.onnxruntime.provider import Provider
from evo.models.model import open_model
from tests import nets
from tests.programs import python

HUGE = 2**23  # the outer sum of so many floats takes 256 TiB


def outer_sum(folder, size):
    text = f"g (float[{size},1] x) => (float[{size},{size}] y) {{ t = Transpose(x) y = Add(x, t) }}"
    return nets.save(folder / "outer.onnx", text)


def attention(folder, size):
    """A model whose input and output are small, but which needs the outer sum inside."""
    body = "t = Transpose(x)  a = Add(x, t)  s = Softmax(a)  y = MatMul(s, x)"
    text = f"g (float[{size},1] x) => (float[{size},1] y) {{ {body} }}"
    return nets.save(folder / "attention.onnx", text)


def column(size):
    return np.ones((size, 1), np.float32)


@pytest.mark.parametrize("backend", ["native", "onnxruntime", "openvino"])
def test_a_frame_too_large_for_any_device_is_the_frames_fault(request, tmp_path, backend):
    if backend == "openvino":
        request.getfixturevalue("openvino")
    with evo.Engine(outer_sum(tmp_path, "n"), backend=backend) as engine:
        assert engine.infer(column(2)).outputs["y"].shape == (2, 2)
        with pytest.raises(evo.FrameError, match=f"could not allocate {4 * HUGE**2:,} bytes"):
            engine.infer(column(HUGE))
        assert engine.infer(column(3)).outputs["y"].tolist() == [[2, 2, 2]] * 3
        assert engine.stats().devices["CPU"].errors == 0


def test_a_fixed_size_that_does_not_fit_counts_against_the_device(tmp_path):
    with evo.Engine(attention(tmp_path, HUGE), backend="onnxruntime") as engine:
        with pytest.raises(evo.DeviceError, match="onnxruntime ran out of memory"):
            engine.infer(column(HUGE))
        assert engine.stats().devices["CPU"].errors == 1


@pytest.mark.parametrize(
    ("size", "error", "message"),
    [(HUGE, evo.DeviceError, "GPU ran out of memory"), ("n", evo.FrameError, "smaller input")],
)
def test_a_provider_that_runs_out_of_memory(tmp_path, size, error, message):
    provider = Provider("CPUExecutionProvider", lambda options, format: ["CPUExecutionProvider"])
    model = open_model(attention(tmp_path, size))
    runner = Accelerator("GPU", provider, ("FP32",)).load(model, "FP32")
    with pytest.raises(error, match=message):
        runner.call({"x": column(HUGE)}, 1, 30).run()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS")
@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_a_process_that_is_short_of_memory_fails_the_device_and_recovers(tmp_path, backend):
    printed = python(f"""
        import resource, numpy, psutil, evo
        engine = evo.Engine({str(outer_sum(tmp_path, 5000))!r}, backend={backend!r},
                            runtime=evo.Runtime(cpu_threads=1))
        x, usual = numpy.ones((5000, 1), "f"), resource.getrlimit(resource.RLIMIT_AS)
        limit = psutil.Process().memory_info().vms + 30 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, usual[1]))
        try:
            engine.infer(x)
        except evo.DeviceError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, usual)
        print(engine.infer(x).outputs["y"].mean())
        """)
    library = "The native backend" if backend == "native" else backend
    assert f"{library} ran out of memory" in printed
    assert printed.endswith("\n2.0\n")
