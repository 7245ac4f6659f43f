import itertools
import shutil
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import evo
from evo.engine.engine import engine_core
from evo.engine.identity import engine_identity
from evo.engine.runtime import runtime_spec
from evo.engine.spec import EngineSpec
from evo.models.resolve import resolve
from tests import nets
from tests.fakes import until
from tests.nets import floats

GREEN = np.full((2, 2, 3), (0, 255, 0), np.uint8)
GPU_PROFILE = Path(evo.__file__).parent / "backends/simulated/profiles/gpu.toml"
CONFIG = """
[runtime]
cpu_threads = 2
profiles = ["gpu.toml"]
[engines.sum]
model = "sum.onnx"
run_mode = "throughput"
[engines.paint]
model = "colours.onnx"
pixel_format = "rgb"
preprocess = { mean = [0, 0.1, 0] }
postprocess = { task = "classify", top = 1, labels = "labels.txt" }
[engines.card]
model = "card.onnx"
devices = "FP16:GPU"
simulate = "always"
"""


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def config(tmp_path, double, colours, four_cores):
    shutil.copy(double, tmp_path / "sum.onnx")
    shutil.copy(double, tmp_path / "card.onnx")
    shutil.copy(colours, tmp_path)
    shutil.copy(GPU_PROFILE, tmp_path)
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    (tmp_path / "evo.toml").write_text(CONFIG)
    return tmp_path / "evo.toml"


@pytest.fixture
def engines(config):
    with evo.load_config(config) as engines:
        yield engines


def reload(engines):
    """Reload, allowing no warning, and return the names of the engines that are new."""
    before = dict(engines)
    with warnings.catch_warnings(action="error"):
        engines.reload()
    return [name for name in engines if engines[name] is not before.get(name)]


def test_rewritten_files_with_the_same_content_change_nothing(engines, config):
    for path in config.parent.iterdir():
        path.write_bytes(path.read_bytes())
    edit(config, '"throughput"', '" throughput " # a comment')
    assert reload(engines) == []


def test_new_content_in_a_file_replaces_only_the_engines_that_use_it(engines, config):
    nets.identity(config.with_name("sum.onnx"), ["n"])
    assert reload(engines) == ["sum"]
    assert engines["sum"].infer(floats(3)).outputs["y"] == [3]

    edit(config.with_name("labels.txt"), "green", "vert")
    assert reload(engines) == ["paint"]
    assert engines["paint"].infer(GREEN).value[0].label == "vert"

    streams = engine_core(engines["card"]).bindings[0].device.units
    edit(config.with_name("gpu.toml"), f"streams = {streams}", f"streams = {streams + 1}")
    assert reload(engines) == ["card"]
    assert sum(engines["card"].plan.devices[0].units) == streams + 1


def test_a_remotes_settings_matter_only_to_the_engines_that_use_it(double):
    def identity(devices, model):
        runtime = evo.Runtime(remotes={"EDGE": f"http://127.0.0.1/v2/models/{model}"})
        settings = runtime_spec(runtime)
        spec = EngineSpec(double).overridden(settings, devices=devices)
        return engine_identity(spec, resolve(spec), settings.catalogue)

    assert identity("FP32:EDGE", "a") == identity("FP32:EDGE", "a") != identity("FP32:EDGE", "b")
    assert identity("FP32:CPU", "a") == identity("FP32:CPU", "b")


def test_engines_come_and_go_and_the_working_folder_may_change(config, monkeypatch):
    monkeypatch.chdir(config.parent)
    with evo.load_config(config.name) as engines:
        monkeypatch.chdir(config.parent.parent)
        edit(config, "engines.sum", "engines.total")
        assert reload(engines) == ["total"]
        assert list(engines) == ["total", "paint", "card"]


@pytest.mark.parametrize("threads", [1, 4, 8])
def test_old_and_new_share_the_new_budget(engines, config, threads):
    old = engines["paint"]
    edit(config, "cpu_threads = 2", f"cpu_threads = {threads}")
    edit(config, "top = 1", "top = 2")
    # A queue that was sized for two streams could not keep eight busy.
    assert reload(engines) == (["sum", "paint"] if threads == 8 else ["paint"])
    everyone = [old, *engines.values()]
    assert {engine.plan.cpu_threads for engine in everyone} == {threads}
    assert len({engine_core(engine).runtime.scheduler for engine in everyone}) == 1
    assert engines["sum"].plan.devices[0].streams == threads


def test_a_run_modes_new_budget_conflicts_with_no_replaced_engine(config):
    text = '[engines.sum]\nmodel = "sum.onnx"\nrun_mode = "throughput:cpu_threads(1)"\n'
    config.write_text(text)
    with evo.load_config(config) as engines:
        edit(config, "(1)", "(3)")
        assert reload(engines) == ["sum"]
        assert engines["sum"].plan.cpu_threads == 3
        config.write_text("[runtime]\ncpu_threads = 2\n" + text.replace(":cpu_threads(1)", ""))
        assert reload(engines) == ["sum"]
        assert engines["sum"].plan.cpu_threads == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [("[engines.card]", "[engines"), ("card.onnx", "gone.onnx"), ('"always"', '"sometimes"')],
)
def test_a_bad_config_changes_nothing(engines, config, old, new):
    before = dict(engines)
    edit(config, "cpu_threads = 2", "cpu_threads = 1")
    edit(config, "top = 1", "top = 2")
    edit(config, old, new)
    with pytest.raises(evo.ConfigError, match=r"evo\.toml"):
        engines.reload()
    assert dict(engines) == before
    assert len(engine_core(engines["sum"]).runtime.threads.engines) == 3
    assert engines["sum"].plan.cpu_threads == 2
    assert len(engines["paint"].infer(GREEN).value) == 1


def test_a_replaced_engine_works_until_it_is_dropped_or_all_are_closed(engines, config):
    held, dropped = engines["paint"], engine_core(engines["sum"])
    edit(config, "top = 1", "top = 2")
    edit(config, "throughput", "latency")
    engines.reload()
    until(dropped.admission.drained.is_set)
    assert len(held.infer(GREEN).value) == 1
    engines.close()
    for call in (lambda: held.infer(GREEN)), engines.reload:
        with pytest.raises(evo.EngineClosedError):
            call()


def test_no_frame_fails_during_reloads(engines, config):
    stop, sizes = threading.Event(), []

    def infer():
        while not stop.is_set():
            try:
                sizes.append(len(engines["paint"].infer(GREEN).value))
            except evo.EvoError as error:
                sizes.append(error)

    threads = [threading.Thread(target=infer) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for old, new in itertools.pairwise([1, 2, 1, 2, 3]):
            edit(config, f"top = {old}", f"top = {new}")
            engines.reload()
            until(lambda new=new: new in sizes[-3:])
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert set(sizes) == {1, 2, 3}
