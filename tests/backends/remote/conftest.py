import pytest

import evo
from evo.scheduling import health
from tests.backends.remote.scripted import ScriptedServer


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(health, "FIRST_PROBE_DELAY_S", 0.02)
    monkeypatch.setattr(health, "MAX_PROBE_DELAY_S", 0.05)


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def open_engine(server, double):
    def open_engine(devices="FP32:EDGE", remote=None, model=double, **settings):
        runtime = evo.Runtime(remotes={"EDGE": remote or server.url})
        return evo.Engine(model, devices, runtime=runtime, **settings)

    return open_engine
