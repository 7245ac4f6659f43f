import contextlib
import gc
import os
import secrets
import signal
import sys
import threading
from pathlib import Path

import hypothesis
import pytest

import evo  # before onnxruntime, to turn its telemetry off
from evo.backends.selection import auto, hardware
from evo.backends.selection.auto_timing import Selection
from evo.cache import FORMAT_VERSION
from evo.models.lookup import find_model
from evo.scheduling.machine import Machine
from evo.scheduling.thread_pool import join
from tests import nets
from tests.fakes import Rig

os.environ[hardware.VISIBLE] = ""  # only the tests that ask for a real GPU meet one
# A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Containers often set this, and then each of a few hundred programs would compile Evo's source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
hypothesis.settings.register_profile("evo", derandomize=True, deadline=None, max_examples=300)
hypothesis.settings.load_profile("evo")

# The files that take longest start first, so that no worker is left with one at the end.
LONGEST = "test_ray.py", "test_examples.py", "test_int8.py", "test_conformance.py"


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.path.name not in LONGEST)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would visit all that the tests have imported


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory, pytestconfig):
    """An empty cache for this run's workers to share. Only the built-in models outlast the run."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if hasattr(pytestconfig, "workerinput") else base) / "cache"
    (root / f"v{FORMAT_VERSION}").mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):  # another worker came first
        (root / f"v{FORMAT_VERSION}" / "zoo").symlink_to(pytestconfig.cache.mkdir("zoo"))
    os.environ["EVO_CACHE_DIR"] = str(root)
    os.environ["EVO_STATE_DIR"] = str(base / "state")  # for fixtures that outlast a test
    return root


@pytest.fixture(autouse=True)
def state(tmp_path_factory, monkeypatch):
    """A state folder for this test alone, which is made only if an event store needs it."""
    folder = tmp_path_factory.getbasetemp() / "state" / secrets.token_hex(8)
    monkeypatch.setenv("EVO_STATE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("evo-")]
    join(ours, timeout=0.5)
    if any(thread.is_alive() for thread in ours):
        gc.collect()  # an engine that was dropped in a cycle closes only now
        join(ours, timeout=10)
    assert [thread.name for thread in ours if thread.is_alive()] == []


@pytest.fixture(scope="session")
def data():
    if "EVO_TEST_DATA" not in os.environ:
        pytest.skip("EVO_TEST_DATA does not name the folder of real models and photos")
    return Path(os.environ["EVO_TEST_DATA"])


@pytest.fixture(scope="session")
def built_in():
    """Fetches a built-in model by name, or skips the test where there is no network."""

    def fetch(name):
        try:
            find_model(name)
        except evo.ModelError as error:
            if "Cannot download" not in str(error):
                raise
            pytest.skip(str(error))
        return name

    return fetch


@pytest.fixture(scope="session")
def double(tmp_path_factory):
    """A model that doubles x, which has any length."""
    return nets.double(tmp_path_factory.mktemp("double") / "double.onnx")


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A model that scores an image's red, green and blue."""
    return nets.colours(tmp_path_factory.mktemp("colours") / "colours.onnx")


@pytest.fixture
def no_compiling(monkeypatch):
    """Makes backend="auto" take onnxruntime, sparing a real model's compilation and trial."""
    monkeypatch.setattr(auto, "select_backend", lambda *_: Selection("onnxruntime"))


@pytest.fixture
def real_gpu(monkeypatch):
    monkeypatch.delenv(hardware.VISIBLE)
    if not hardware.list_hardware("GPU"):
        pytest.skip("no backend lists a GPU; .ci/run shows how to use a software one")
    return hardware.list_hardware("GPU")[0]


@pytest.fixture
def openvino():
    """Makes its backend, from OpenVINO's name for a device."""
    return pytest.importorskip(
        "evo.backends.openvino.backend", exc_type=ImportError
    ).OpenVinoBackend


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr("evo.engine.runtime.read_machine", lambda: Machine(cores=4, threads=8))


@pytest.fixture
def rig(double, four_cores):
    rig = Rig(double)
    yield rig
    rig.close()
