"""What Evo passes to onnxruntime's GPU providers. The CPU's provider runs the model for them."""

import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import evo
from evo.backends import forking, preparation
from evo.backends.accelerator import Accelerator
from evo.backends.onnxruntime import coreml, cuda, provider, tensorrt
from evo.backends.onnxruntime.run_lock import RunLock
from evo.backends.selection.hardware import INTEL, NVIDIA, UNKNOWN_VENDOR
from evo.models.model import open_model
from tests import nets

AMD = 0x1002
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int cuInit(int flags) { puts("a driver's chatter"); return atoi(getenv("CU_INIT")); }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *card, int number) { *card = number; return 0; }
int cuDeviceGetName(char *name, int size, int card) { return !sprintf(name, "RTX %d", card); }
"""


@pytest.fixture
def sessions(monkeypatch):
    """Records each session that a provider is asked for."""
    made, real = [], ort.InferenceSession

    def session(path, options, providers, enable_fallback):
        if providers == ["CPUExecutionProvider"]:
            return real(path, options, providers)
        [(name, settings)] = providers or added[-1:]
        graph = onnx.load(path, load_external_data=False).graph
        made.append(SimpleNamespace(settings=settings, options=options, graph=graph))
        return SimpleNamespace(
            run=real(path, options, ["CPUExecutionProvider"]).run,
            get_providers=lambda: [name],
            get_provider_graph_assignment_info=list,
        )

    def add_provider(options, adapters, settings):
        added.append((adapters[0].ep_name, settings | {"adapter": adapters[0]}))

    added = []
    monkeypatch.setattr(provider, "original", SimpleNamespace(InferenceSession=session))
    monkeypatch.setattr(ort.SessionOptions, "add_provider_for_devices", add_provider)
    return made


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(nets.convnet(tmp_path_factory.mktemp("net") / "net.onnx"))


def adapter(name, vendor=NVIDIA, **metadata):
    device = SimpleNamespace(
        type=ort.OrtHardwareDeviceType.GPU, vendor_id=vendor, vendor="", metadata=metadata
    )
    return SimpleNamespace(ep_name=name, device=device)


@pytest.mark.parametrize(
    ("format", "tf32", "precision"),
    [("FP32", 0, "FP32"), ("FP16", 1, "FP16"), ("I8", 0, "8-bit values, computed in FP32")],
)
def test_cudas_settings_and_what_it_says_runs(sessions, model, format, tf32, precision):
    assert cuda.open_provider(1).load(model, format).precision == precision
    expected = {"device_id": 1, "use_tf32": tf32, "cudnn_conv_algo_search": "HEURISTIC"}
    assert sessions[-1].settings == expected


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it builds a driver")
def test_cudas_driver_is_asked_only_in_a_child(tmp_path, monkeypatch, capfd):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))  # too late for this process to see it
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setenv("CU_INIT", "0")
    assert [card.name for card in cuda.find("GPU")] == ["RTX 0", "RTX 1"]
    monkeypatch.setenv("CU_INIT", "803")
    with pytest.raises(evo.DeviceError, match="CUDA error 803"):
        cuda.find("GPU")
    assert capfd.readouterr().out == ""


def test_a_forked_child_is_told_that_a_provider_is_spent(monkeypatch, model):
    monkeypatch.setitem(forking._first_user, "CUDAExecutionProvider", os.getppid())
    with pytest.raises(evo.DeviceError, match=r"has run in the parent process.*'spawn'"):
        cuda.open_provider(0).load(model, "FP32")


@pytest.fixture
def rtx_cards(monkeypatch):
    """Three cards, and a plugin that offers those whose addresses are put in the returned list."""
    name, offered, registered = "NvTensorRTRTXExecutionProvider", [], []
    plugin = SimpleNamespace(get_ep_name=lambda: name, get_library_path=lambda: "plugin.so")
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_nv_tensorrt_rtx", plugin)
    monkeypatch.setattr(ort, "register_execution_provider_library", lambda *x: registered.append(x))
    monkeypatch.setattr(
        ort, "get_ep_devices", lambda: [adapter(name, pci_bus_id=n) for n in offered if registered]
    )
    monkeypatch.setattr(tensorrt, "card_names", lambda: ["RTX 4090", "A100", "RTX 3060"])
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # so that it is put back afterwards
    monkeypatch.setattr(tensorrt, "ask_in_child", lambda question: question())
    return offered


def test_threads_that_list_a_plugin_at_once_register_it_once(monkeypatch):
    plugin = SimpleNamespace(get_ep_name=lambda: "Plugin", get_library_path=lambda: "plugin.so")
    registered = []

    def register(name, path):
        time.sleep(0.05)
        registered.append(adapter("Plugin"))

    monkeypatch.setattr(ort, "register_execution_provider_library", register)
    monkeypatch.setattr(ort, "get_ep_devices", lambda: registered)
    with ThreadPoolExecutor(3) as threads:
        listed = list(threads.map(provider.list_plugin_adapters, [plugin] * 3))
    assert [len(adapters) for adapters in (registered, *listed)] == [1] * 4


def test_tensorrt_runs_on_the_card_that_it_names(rtx_cards, sessions, model, monkeypatch):
    with pytest.raises(evo.DeviceError, match="does not offer the RTX 4090"):
        tensorrt.find("GPU")
    rtx_cards += ["03:00", "01:00"]
    cards = tensorrt.find("GPU")
    assert [card.name for card in cards] == ["NVIDIA's card at 01:00", "NVIDIA's card at 03:00"]
    assert cards[1].open().load(model, "FP16").precision == "FP16"
    assert sessions[-1].settings.pop("adapter").device.metadata == {"pci_bus_id": "03:00"}
    assert sessions[-1].settings == {"enable_cuda_graph": "0"}
    monkeypatch.setattr(tensorrt, "card_names", lambda: ["RTX 4090"] * 2)
    assert [card.name for card in tensorrt.find("GPU")] == ["RTX 4090"] * 2
    monkeypatch.setattr(tensorrt, "card_names", list)
    assert tensorrt.find("GPU") == []


def test_tensorrt_computes_fp32_in_full_unless_tf32_is_asked_for(
    rtx_cards, sessions, model, monkeypatch
):
    def load():
        return Accelerator("GPU", tensorrt.open_provider(0), ("FP32",)).load(model, "FP32")

    rtx_cards.append("01:00")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    with pytest.warns(evo.EvoWarning, match=r"computes FP32 in TF32 \(set NVIDIA_TF32_OVERRIDE=0"):
        assert load().precision.startswith("TF32")
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE")
    assert (load().precision, os.environ["NVIDIA_TF32_OVERRIDE"]) == ("FP32", "0")


def test_coreml_is_given_no_external_weights(sessions, tmp_path, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CoreMLExecutionProvider"])
    w, x = nets.noise(64, 64), nets.noise(1, 64)
    text = "g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }"
    model = open_model(nets.save(tmp_path / "m.onnx", text, w=w))
    runner = coreml.find("GPU")[0].open().load(model, "FP32")
    assert [len(tensor.raw_data) for tensor in sessions[-1].graph.initializer] == [w.nbytes]
    np.testing.assert_allclose(runner.call({"x": x}, 1, 30).run()["y"], x @ w, atol=1e-4)


@pytest.mark.parametrize(
    ("cards", "name", "vendor"),
    [
        ({AMD: {"Description": "Radeon"}}, "Radeon", AMD),
        ({INTEL: {}, NVIDIA: {"Discrete": "1"}}, "The system's choice of 2 cards", NVIDIA),
        ({INTEL: {}, AMD: {}}, "The system's choice of 2 cards", UNKNOWN_VENDOR),
    ],
)
def test_webgpu_is_one_device_however_many_cards(monkeypatch, cards, name, vendor):
    webgpu = pytest.importorskip("evo.backends.onnxruntime.webgpu", exc_type=ImportError)
    adapters = [adapter("WebGpuExecutionProvider", v, **facts) for v, facts in cards.items()]
    monkeypatch.setattr(provider.ort, "get_ep_devices", lambda: adapters)
    assert [(card.name, card.vendor) for card in webgpu.find("GPU")] == [(name, vendor)]


@pytest.mark.parametrize("runs", [False, True])
@pytest.mark.parametrize("vendor", [0x1234, 0x1A03, 0x1414, NVIDIA])  # QEMU, ASPEED, Microsoft
def test_a_doubtful_webgpu_adapter_counts_only_if_it_runs(monkeypatch, vendor, runs):
    webgpu = pytest.importorskip("evo.backends.onnxruntime.webgpu", exc_type=ImportError)
    adapters = [adapter("WebGpuExecutionProvider", vendor, pci_bus_id="0000:01:00.0")]
    monkeypatch.setattr(provider.ort, "get_ep_devices", lambda: adapters)
    monkeypatch.setattr(webgpu.cards, "is_withheld", lambda address: vendor == NVIDIA)
    monkeypatch.setattr(webgpu, "ask_in_child", lambda question: runs)
    assert len(webgpu.find("GPU")) == runs
    adapters.append(adapter("WebGpuExecutionProvider", AMD, Description="Radeon"))
    assert [card.name for card in webgpu.find("GPU")] == ["Radeon"]


@pytest.mark.parametrize("has_hung", [False, True])
def test_waiting_for_the_lock_is_timed_only_behind_a_hung_run(has_hung):
    lock, paused, resumed = RunLock(), threading.Event(), threading.Event()

    def run():
        preparation.this_thread.clock = SimpleNamespace(pause=paused.set, resume=resumed.set)
        with lock.for_run(30):
            return resumed.is_set()

    with ThreadPoolExecutor(1) as pool:
        with lock.for_run(0 if has_hung else 300):
            waiter = pool.submit(run)
            assert paused.wait(30)
            assert resumed.wait(30 if has_hung else 0) == has_hung
            assert not waiter.done()
        assert waiter.result()
