"""Clashing builds of onnxruntime and OpenCV, in folders laid out as pip leaves them."""

import json
import shlex
import sys
import tomllib
import types
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from evo._util.requirements import extra_advice, pip_command
from evo.cli.installation import find_problems, switch_commands
from tests.programs import evo_command, run

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
PIP = f"{shlex.quote(sys.executable)} -m pip"
REINSTALL = f"{PIP} install --force-reinstall --no-deps"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Return a folder that comes first on the path, here and in child processes."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return tmp_path


def install(site, name, version, file=None):
    file = file or f"{'cv2' if name.startswith('opencv') else 'onnxruntime'}/__init__.py"
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / "RECORD").write_text(f"{file},,\n{folder.name}/METADATA,,\n")
    return folder


def damage(site, module, code=""):
    (site / module).mkdir()
    (site / module / "__init__.py").write_text(code)


def test_one_build_is_no_problem_even_with_a_plugin_or_a_hidden_build(site):
    install(site, "onnxruntime-gpu", "1.30.0")  # hides the environment's own
    install(site, "onnxruntime-ep-webgpu", "0.4.0", "onnxruntime_ep_webgpu/__init__.py")
    assert find_problems() == []


@pytest.mark.parametrize(
    ("kept", "others"),
    [
        ("onnxruntime-gpu", "onnxruntime"),
        ("onnxruntime-directml", "onnxruntime"),
        ("opencv-python", "opencv-python-headless"),
        ("opencv-contrib-python-headless", "opencv-python-headless"),
        ("opencv-contrib-python", "opencv-python opencv-python-headless"),
    ],
)
def test_of_several_builds_the_users_own_is_kept_at_its_version(site, kept, others):
    install(site, kept, "5.0.1")
    for name in others.split():
        install(site, name, "5.1.0")
    (problem,) = find_problems()
    assert f"{kept} 5.0.1" in problem.reason
    assert problem.commands == (f"{PIP} uninstall --yes {others}", f"{REINSTALL} {kept}==5.0.1")


def test_a_build_from_a_wheel_is_restored_from_that_wheel(site):
    install(site, "onnxruntime", "1.30.0")
    origin = {"url": "file:///wheels/onnxruntime_gpu-1.30.0-py3-none-any.whl", "archive_info": {}}
    (install(site, "onnxruntime-gpu", "1.30.0") / "direct_url.json").write_text(json.dumps(origin))
    assert find_problems()[0].commands[-1] == f"{REINSTALL} {origin['url']}"


def test_an_old_build_is_reported(site):
    install(site, "opencv-python", "4.10.0.84")
    (problem,) = find_problems()
    assert "4.10.0.84, and Evo needs >=4.13" in problem.reason
    assert problem.commands == (f"{PIP} install --upgrade opencv-python",)


def test_with_no_build_evos_own_is_offered(monkeypatch):
    monkeypatch.setattr("evo.cli.installation._installed_builds", lambda module: [])
    assert find_problems() == []  # as with a build from source, which has no metadata
    monkeypatch.setitem(sys.modules, "cv2", types.ModuleType("cv2"))
    (problem,) = find_problems()
    assert problem.commands == (f"{PIP} install 'opencv-python-headless>=4.13'",)


def test_without_a_desktop_the_headless_twin_is_offered(site, monkeypatch):
    install(site, "opencv-contrib-python", "5.0.1")
    damage(site, "cv2", "raise ImportError('libGL.so.1: cannot open shared object file')")
    monkeypatch.delitem(sys.modules, "cv2", raising=False)
    assert find_problems()[0].commands == (
        f"{PIP} uninstall --yes opencv-contrib-python",
        f"{PIP} install 'opencv-contrib-python-headless>=4.13'",
    )


def test_devices_prints_the_repair_under_its_table(site):
    install(site, "onnxruntime", "1.30.0"), install(site, "onnxruntime-gpu", "1.30.0")
    done = evo_command("devices", run=run)
    assert (done.returncode, "MYRIAD" in done.stdout) == (0, True)
    assert done.stdout.endswith(
        f"    {PIP} uninstall --yes onnxruntime\n    {REINSTALL} onnxruntime-gpu==1.30.0\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "module"), [("onnxruntime-gpu", "onnxruntime"), ("opencv-python", "cv2")]
)
def test_a_build_that_lost_its_files_is_explained_by_every_command(site, colours, build, module):
    install(site, build, "5.0.1")
    damage(site, module)
    repair = f"{REINSTALL} {build}==5.0.1"
    (problem,) = json.loads(evo_command("devices", "--json", run=run).stdout)["problems"]
    assert ("does not import" in problem["reason"], problem["commands"]) == (True, [repair])
    done = evo_command("bench", colours, "--seconds", 0.01, run=run)
    assert (done.returncode, repair in done.stderr) == (2, True), done.stderr


def test_changing_the_build_removes_the_old_one_first(site):
    wanted = "onnxruntime-gpu[cuda,cudnn]"
    add = f"{PIP} install '{wanted}>=1.24.4'"
    assert switch_commands(wanted) == (f"{PIP} uninstall --yes onnxruntime", add)
    install(site, "onnxruntime-gpu", "1.30.0")
    assert switch_commands(wanted) == (add,)


@pytest.mark.parametrize("extra", ["heic", "openvino", "plot", "ray", "serve", "video", "webgpu"])
def test_advice_names_an_extras_own_packages_and_nothing_else(extra):
    words = shlex.split(extra_advice(extra).split("`")[3])
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    declared = [line.partition(";")[0] for line in PROJECT["optional-dependencies"][extra]]
    assert {*map(Requirement, words[4:])} == {*map(Requirement, declared)}


def test_an_environment_without_pip_gets_uvs_commands(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(sys, "executable", "/my env/python")
    assert pip_command("uninstall", "a") == "uv pip uninstall --python '/my env/python' a"


def test_windows_gets_double_quotes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "executable", r"C:\env\python.exe")
        command = pip_command("install", "av>=18")
    assert command == r'C:\env\python.exe -m pip install "av>=18"'


def test_the_requirements_leave_out_only_a_build_that_the_user_has(site):
    """With -S, the process sees none of this environment's packages, as after `--no-deps`."""
    with (install(site, "evo-engine", "0.1.0", "evo/__init__.py") / "METADATA").open("a") as file:
        file.write("Provides-Extra: video\nRequires-Dist: av>=18; extra == 'video'\n")
        file.writelines(f"Requires-Dist: {line}\n" for line in PROJECT["dependencies"])

    def printed(*extras):
        return run("-S", "-m", "evo.requirements", *extras, cwd=Path(__file__).parents[2])

    (site / "onnxruntime").mkdir()  # what an uninstall leaves behind
    assert printed().stdout.splitlines() == PROJECT["dependencies"]
    damage(site, "cv2")
    others = [line for line in PROJECT["dependencies"] if not line.startswith("opencv")]
    assert printed("video").stdout.splitlines() == [*others, "av>=18"]
    install(site, "opencv-python-headless", "4.13.0")
    assert printed().stdout.splitlines() == PROJECT["dependencies"]
    assert "no extra 'vidoe'. Its extras are video." in printed("vidoe").stderr
