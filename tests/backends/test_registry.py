"""A backend is one file and one registry line: the manual's example is tried in a copy of Evo."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import evo
from tests import nets
from tests.programs import evo_command, python

PAGE = Path(__file__).parents[2] / "docs/extending.md"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A folder in which `import evo` finds the copy with the toy backend."""
    root = tmp_path_factory.mktemp("checkout")
    backends = shutil.copytree(Path(evo.__file__).parent, root / "evo") / "backends"
    blocks = re.findall(
        r"```py\n# evo/backends/(\w+\.py).*?\n(.*?)```", PAGE.read_text(), re.DOTALL
    )
    (backends / "toy.py").write_text("\n\n".join(code for name, code in blocks if name == "toy.py"))
    [line] = re.findall(r'`("toy": _Entry\("toy", \("CPU", "GPU"\)\),)`', PAGE.read_text())
    registry = backends / "registry.py"
    registry.write_text(registry.read_text().replace("\n}\n", f"\n    {line}\n}}\n", 1))
    return root


@pytest.mark.slow
def test_it_runs_by_name_and_as_a_gpu(checkout, double, monkeypatch):
    monkeypatch.delenv("EVO_VISIBLE_GPUS")
    printed = python(
        f"""
        import numpy, evo
        from evo.backends.selection.hardware import list_hardware
        last_gpu = f"FP32:GPU.{{len(list_hardware('GPU')) - 1}}"
        for devices in "FP32:CPU", last_gpu:
            with evo.Engine({str(double)!r}, devices, backend="toy") as engine:
                device = engine.plan.devices[0]
                y = engine.infer(numpy.ones(1, "f")).outputs["y"]
                print(device.backend, device.precision, y)
        """,
        cwd=checkout,
    )
    assert printed == "toy FP32 [2.]\nToy FP32 [2.]\n"


def test_auto_times_it_in_its_child_and_can_choose_it(checkout):
    with (checkout / "evo/backends/selection/auto_timing.py").open("a") as file:
        file.write("\nfastest = lambda seconds: list(seconds)[-1]\n")  # whatever the clock says
    text = "g (float[200,200] x) => (float[200,200] y) { y = MatMul(x, w) }"
    model = nets.save(checkout / "product.onnx", text, w=nets.noise(200, 200))
    code = f"import evo; print(evo.Engine({str(model)!r}).plan.devices[0].backend)"
    assert python(code, cwd=checkout) == "toy\n"


@pytest.mark.slow
def test_the_commands_know_it(checkout, colours):
    rows = json.loads(evo_command("devices", "--json", cwd=checkout).stdout)["devices"]
    assert [row["status"] for row in rows if row["backend"] == "toy"] == ["real"]
    Image.new("RGB", (8, 8)).save(checkout / "black.png")
    arguments = "run", colours, "black.png", "--scale", "1", "--backend", "toy"
    done = evo_command(*arguments, cwd=checkout)
    assert done.returncode == 0, done.stderr
    assert "toy" in evo_command("run", "--help", cwd=checkout).stdout
