"""Real backends. In CI the GPU is WebGPU on SwiftShader, and OpenVINO runs on the CPU."""

import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import evo
from evo.backends import registry
from evo.backends.accelerator import Accelerator
from evo.backends.arithmetic import accelerator_arithmetic
from evo.backends.onnxruntime import cuda
from evo.backends.onnxruntime.graph_cache import export_portable
from evo.backends.onnxruntime.provider import Provider
from evo.backends.selection import cards, hardware
from evo.backends.selection.catalogue import Catalogue
from evo.backends.selection.hardware import INTEL, NVIDIA, Hardware
from evo.backends.selection.survey import survey
from evo.models.lookup import find_model
from tests import nets
from tests.nets import floats
from tests.programs import evo_command, python

ONE_INPUT = "g (float[n] x) => (float[n] y) {{ {} }}"


@pytest.fixture
def pci_bus(monkeypatch, tmp_path):
    """An empty PCI bus, as Linux shows it, and a function that plugs a device in."""

    def plug(vendor, driver=None, device_file=None, kind="0x030000"):
        device = tmp_path / "pci" / f"0000:{vendor:x}:00.0"
        (device / "drm" / "renderD128").mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor:#06x}\n")
        (device / "class").write_text(f"{kind}\n")
        if driver:
            (tmp_path / driver).mkdir()
            (device / "driver").symlink_to(tmp_path / driver)
        if device_file:
            (tmp_path / "dev" / device_file).mkdir(parents=True)

    monkeypatch.setattr(cards, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(cards, "_DEVICE_FILES", tmp_path / "dev")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return plug


@pytest.fixture
def machine_with(monkeypatch, pci_bus):
    """Steers what each backend lists: its cards, or its `find`."""

    def install(**listed):
        def module_of(backend):
            if backend in registry.CPU_BACKENDS and backend != "openvino":
                return real_module_of(backend)
            found = listed.get(backend, [])
            return SimpleNamespace(find=found if callable(found) else lambda kind: found)

        real_module_of = registry.module_of
        monkeypatch.setattr(registry, "module_of", module_of)

    monkeypatch.delenv(hardware.VISIBLE)
    monkeypatch.setattr(registry, "is_installed", lambda backend: True)
    monkeypatch.setattr(hardware, "_discover", hardware._discover.__wrapped__)
    return install


def test_numbering_counts_each_card_once(machine_with, monkeypatch):
    def listed(backend, *vendors):
        return [Hardware(f"{backend}{n}", backend, v, 1, None) for n, v in enumerate(vendors)]

    machine_with(
        webgpu=listed("webgpu", INTEL, 0x1002, NVIDIA, NVIDIA),
        openvino=listed("openvino", INTEL),
        cuda=listed("cuda", NVIDIA, NVIDIA),
    )
    assert [x.name for x in hardware.list_hardware("GPU")] == [
        "cuda0",
        "cuda1",
        "openvino0",
        "webgpu1",
    ]
    monkeypatch.setenv(hardware.VISIBLE, "3,0")
    assert [x.name for x in hardware.list_hardware("GPU")] == ["webgpu1", "cuda0"]
    monkeypatch.setenv(hardware.VISIBLE, "first")
    with pytest.raises(evo.ConfigError, match="EVO_VISIBLE_GPUS must be"):
        hardware.list_hardware("GPU")


def working_card():
    provider = Provider("CPUExecutionProvider", lambda options, format: ["CPUExecutionProvider"])
    return Hardware("A card", "WebGPU", INTEL, 1, lambda: provider)


def cuda_and_webgpu(kind):
    return ["cuda", "webgpu"] if kind == "GPU" else []


def gpu_rows():
    rows = survey(Catalogue()).devices
    return [(row.status, row.backend, row.reason) for row in rows if row.name.startswith("GPU")]


@pytest.mark.parametrize("error", [ImportError, OSError, ZeroDivisionError])
def test_a_broken_backend_hides_no_other_gpu(machine_with, monkeypatch, double, capsys, error):
    def broken(kind):
        print("a library's chatter")
        raise error("no libfoo.so")

    machine_with(cuda=broken, webgpu=[working_card()])
    monkeypatch.setattr(
        registry, "installed_for", lambda kind: ["cuda", "webgpu"] * (kind == "GPU")
    )
    reason = (
        "The cuda backend is installed, but cannot look for a GPU: no libfoo.so. "
        "Repair or uninstall it."
    )
    assert gpu_rows() == [("real", "WebGPU", "A card ran a tiny model"), ("broken", "cuda", reason)]
    with (
        pytest.warns(evo.EvoWarning, match="no libfoo.so.* Without it, GPU is A card"),
        evo.Engine(double, "FP32:GPU", runtime=evo.Runtime()) as engine,
    ):
        assert not engine.infer(floats(1)).simulated
    with pytest.raises(evo.DeviceError, match=r"GPU\.1 is missing: .* The cuda backend is"):
        evo.Engine(double, "FP32:GPU.1", simulate="never")
    with pytest.warns(evo.SimulatedDeviceWarning, match="The cuda backend is .*no libfoo.so"):
        evo.Engine(double, "FP32:GPU.1", runtime=evo.Runtime()).close()
    assert capsys.readouterr().out == ""
    machine_with(cuda=broken)
    assert [row[:2] for row in gpu_rows()] == [("simulated", "simulation"), ("broken", "cuda")]


def failing(error):
    def find(kind):
        if kind == "GPU":
            raise error
        return []

    return find


DRIVER_ERROR = evo.DeviceError("NVIDIA's driver gave CUDA error 803")


@pytest.mark.parametrize(
    ("card", "listed", "cause"),
    [
        (None, {"cuda": failing(DRIVER_ERROR)}, "CUDA error 803. Install or update NVIDIA's"),
        ([NVIDIA], {"webgpu": failing(OSError("no libfoo.so"))}, "no libfoo.so. Repair"),
        ([NVIDIA], {}, "has an NVIDIA GPU, but the tensorrt backend .*nvidia-smi"),
        ([NVIDIA, "nvidia", "nvidiactl"], {}, "has an NVIDIA GPU"),
        ([INTEL, "i915", "dri/renderD128"], {}, "has an Intel GPU, .*intel-opencl-icd"),
    ],
)
def test_a_present_gpu_that_cannot_run_is_an_error(
    machine_with, pci_bus, monkeypatch, double, card, listed, cause
):
    machine_with(**listed)
    if card:
        pci_bus(*card)
    with pytest.raises(evo.DeviceError, match=f"GPU cannot run.*{cause}.*simulate='always'"):
        evo.Engine(double, "FP32:GPU,CPU")
    assert {row[0] for row in gpu_rows()} == {"broken"}
    assert Catalogue().choose("GPU", simulate="always").simulated
    monkeypatch.setenv(hardware.VISIBLE, "")
    assert Catalogue().choose("GPU").simulated


@pytest.mark.parametrize(
    "card",
    [
        [0x1234],  # QEMU's display
        [INTEL, None, None, "0x020000"],  # a network card
        [NVIDIA, "nvidia"],  # the host's, seen from a container
        [INTEL, "i915"],
    ],
)
def test_a_machine_with_no_gpu_of_its_own_simulates_one(machine_with, pci_bus, card):
    machine_with(openvino=failing(ImportError("no libfoo.so")))
    pci_bus(*card)
    assert Catalogue().choose("GPU").simulated


def test_a_gpu_that_is_hidden_or_has_no_backend_is_simulated(machine_with, pci_bus, monkeypatch):
    machine_with()
    pci_bus(NVIDIA)
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")
        assert Catalogue().choose("GPU").simulated
    monkeypatch.setattr(registry, "installed_for", lambda kind: ["cuda", "openvino"])
    monkeypatch.setattr(cuda.ort, "get_available_providers", list)
    assert Catalogue().choose("GPU").simulated
    monkeypatch.setattr(cuda.ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(evo.DeviceError, match="the cuda backend cannot reach it"):
        Catalogue().choose("GPU")


def test_a_card_that_another_backend_runs_is_no_fault(machine_with, pci_bus):
    machine_with(tensorrt=failing(DRIVER_ERROR), cuda=[Hardware("A100", "CUDA", NVIDIA, 2, None)])
    pci_bus(NVIDIA)
    assert [Catalogue().choose(name).simulated for name in ("GPU", "GPU.1")] == [False, True]


def test_the_real_webgpu_plugin_with_no_driver_is_no_gpu(real_gpu, double):
    if "software" not in real_gpu.name:
        pytest.skip("this needs the adapter that the plugin offers for a software driver")
    printed = python(f"""
        import os, warnings
        os.environ["VK_ICD_FILENAMES"] = os.devnull
        import numpy, evo
        warnings.simplefilter("ignore", evo.SimulatedDeviceWarning)
        with evo.Engine({str(double)!r}, "FP32:GPU") as engine:
            print(engine.infer(numpy.ones(1, "f")).simulated)
        """)
    assert printed == "True\n"


def test_a_card_that_cannot_start_hides_no_other_gpu(machine_with, monkeypatch):
    machine_with(cuda=[Hardware("B", "CUDA", NVIDIA, 1, lambda: 1 / 0)], webgpu=[working_card()])
    monkeypatch.setattr(
        registry, "installed_for", lambda kind: ["cuda", "webgpu"] * (kind == "GPU")
    )
    assert gpu_rows() == [
        ("broken", "CUDA", "B, through CUDA, cannot start: division by zero."),
        ("real", "WebGPU", "A card ran a tiny model"),
    ]


def test_a_driver_that_crashes_takes_only_a_child_with_it(monkeypatch):
    with pytest.raises(evo.DeviceError, match="Listing devices failed: its process ended"):
        hardware.ask_in_child(functools.partial(os._exit, 9))
    monkeypatch.setattr("sys.executable", None)  # as in a program that embeds Python
    assert hardware.ask_in_child(os.getpid) == os.getpid()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_falls_back_whole_is_an_error_and_never_simulated(machine_with, double):
    if "CUDAExecutionProvider" in cuda.ort.get_available_providers():
        pytest.skip("this test needs a build without CUDA")
    machine_with(cuda=[Hardware("A card", "CUDA", NVIDIA, 2, lambda: cuda.open_provider(0))])
    with pytest.raises(evo.DeviceError, match=r"GPU \(A card, through CUDA\) is.*cuda,cudnn"):
        evo.Engine(double, "FP32:GPU,CPU")
    with evo.Engine(double, "FP32:GPU", simulate="always") as engine:
        assert engine.infer(floats(1)).simulated
    with pytest.warns(evo.SimulatedDeviceWarning, match="has only 1 GPU"):
        evo.Engine(double, "FP32:GPU.1").close()


def test_fp16_is_a_real_fp16_graph_that_spares_huge_weights(tmp_path):
    text = ONE_INPUT.format("a = Mul(x, small)  b = Sqrt(a)  y = Div(b, huge)")
    model = find_model(nets.save(tmp_path / "m.onnx", text, small=floats(3), huge=floats(1e6)))
    graph = onnx.load(export_portable(model, accelerator_arithmetic("FP16"))).graph
    kinds = sorted(onnx.numpy_helper.to_array(each).dtype.name for each in graph.initializer)
    assert kinds == ["float16", "float32"]
    assert [node.op_type for node in graph.node] == ["Cast", "Mul", "Sqrt", "Cast", "Div"]


def test_nodes_that_fall_back_are_in_the_plan(real_gpu, tmp_path):
    if real_gpu.backend != "WebGPU":
        pytest.skip("which operators fall back depends on the provider")
    partly = nets.save(tmp_path / "a.onnx", ONE_INPUT.format("a = Add(x, x)  y = Selu(a)"))
    with evo.Engine(partly, "FP32:GPU") as engine:
        assert engine.plan.devices[0].fallbacks == ("y (Selu)",)
        assert "GPU leaves 1 node to the CPU: y (Selu)." in str(engine.plan)
    with pytest.raises(evo.DeviceError, match="can run no node"):
        evo.Engine(nets.save(tmp_path / "b.onnx", ONE_INPUT.format("y = Selu(x)")), "FP32:GPU")


@pytest.mark.slow
def test_engines_share_a_real_gpu_from_many_threads(real_gpu, double):
    def work(number):
        with evo.Engine(double, "FP32:GPU", "throughput", runtime=evo.Runtime()) as engine:
            return [r.outputs["y"][0] for r in engine.map(floats(number + n) for n in range(30))]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [
            [2 * (k + n) for n in range(30)] for k in range(4)
        ]


@pytest.mark.parametrize("device", ["GPU", "CPU"])
def test_a_bad_frame_is_not_the_devices_fault(request, tmp_path, device):
    request.getfixturevalue("real_gpu" if device == "GPU" else "openvino")
    model = nets.save(tmp_path / "m.onnx", ONE_INPUT.format("y = Add(x, w)"), w=floats(1, 2))
    with evo.Engine(model, f"FP32:{device}", backend="openvino") as engine:
        with pytest.raises(evo.FrameError, match=r"cannot run on x \(3,\)"):
            engine.infer(floats(1, 2, 3))
        assert engine.infer(floats(1, 1)).outputs["y"].tolist() == [2, 3]
        assert engine.stats().devices[device].errors == 0


def test_openvinos_accelerator_path_runs_on_its_cpu(openvino, machine_with, tmp_path):
    """HETERO:CPU takes the same route through Evo as an Intel GPU."""
    machine_with(openvino=[Hardware("x", "OpenVINO", INTEL, 2, lambda: openvino("HETERO:CPU"))])
    model, x = nets.convnet(tmp_path / "net.onnx"), nets.noise(1, 3, 32, 32)
    with evo.Engine(model) as cpu, evo.Engine(model, "FP16:NPU", "throughput") as npu:
        for result in npu.map([x] * 6):
            assert not result.simulated
            np.testing.assert_allclose(result.outputs["y"], cpu.infer(x).outputs["y"], atol=0.05)


def test_a_wrong_answer_makes_a_device_broken(double):
    call = SimpleNamespace(run=lambda: {"y": np.zeros((1, 2, 4, 4), np.float32)})
    runner = SimpleNamespace(prepare=lambda *_: None, call=lambda *_: call)
    backend = SimpleNamespace(load=lambda *_: runner)
    with pytest.raises(evo.DeviceError, match="wrong answer"):
        Accelerator("GPU", backend, ("FP32",)).load(find_model(double), "FP32")


def test_openvino_shares_the_budget_and_owns_no_callers_array(openvino, double, four_cores):
    with evo.Engine(double, run_mode="throughput", backend="openvino") as engine:
        with evo.Engine(double, run_mode="latency:cpu_threads(2)") as other:
            assert engine.plan.devices[0].units == (1, 1)
            assert engine._core.queue.devices == other._core.queue.devices
        inputs = [floats(n, n, n, n)[::2] for n in range(40)]
        results = list(engine.map(inputs)) + [engine.infer(x) for x in inputs]
    assert [r.outputs["y"].tolist() for r in results] == [[2 * n] * 2 for n in range(40)] * 2
    assert [x.tolist() for x in inputs] == [[n, n] for n in range(40)]


def test_a_forked_child_is_told_that_openvino_is_spent(openvino, double):
    printed = python(f"""
        import os, numpy, evo
        engine = evo.Engine({str(double)!r}, backend="openvino")
        engine.infer(numpy.ones(1, "f"))
        if os.fork():
            print(os.wait()[1])
        else:
            try:
                evo.Engine({str(double)!r}, backend="openvino")
            except evo.DeviceError as error:
                print(error)
        """)
    assert printed.endswith("'spawn' method.\n0\n")


@pytest.mark.slow
def test_the_command_tries_each_device(real_gpu):
    rows = json.loads(evo_command("devices", "--json").stdout)["devices"]
    assert {row["status"] for row in rows if row["name"].startswith(("CPU", "GPU"))} == {"real"}
    assert real_gpu.name in next(row["reason"] for row in rows if row["name"].startswith("GPU"))


def test_a_gpu_without_fp16_uses_fp32_and_says_so(real_gpu, double):
    if "software" not in real_gpu.name:
        pytest.skip("only SwiftShader is known to lack FP16")
    with (
        pytest.warns(evo.EvoWarning, match="cannot compute in FP16"),
        evo.Engine(double, "FP16:GPU") as engine,
    ):
        assert engine.infer(floats(1e6)).outputs["y"] == 2e6
        assert engine.plan.devices[0].precision == "FP32"
