"""`Runtime(remotes=...)` and `[runtime.remotes]`, and how the commands show a remote."""

import json
import pickle
import traceback

import pytest

import evo
from evo._util.text import redacted
from evo.config.schema import read_config
from evo.config.writing import config_text
from evo.engine.runtime import runtime_spec
from tests.backends.remote.scripted import ScriptedServer
from tests.nets import floats
from tests.programs import evo_command

URL = "http://127.0.0.1:8000/v2/models/m"


def remotes_of(runtime):
    return runtime_spec(runtime).remotes


@pytest.mark.parametrize("typed", [f" {URL}\n", f"{URL}/", f"{URL}/infer", {"url": URL}])
def test_a_url_may_be_typed_in_several_ways(typed):
    assert remotes_of(evo.Runtime(remotes={"EDGE": typed}))["EDGE"].url == URL


@pytest.mark.parametrize(
    ("remotes", "cause"),
    [
        ("http://me:s3cret@127.0.0.1/v2/models/m", "must map names to URLs"),
        ({"http://me:s3cret@127.0.0.1/v2/models/m": "EDGE"}, "capitals"),
        ({"edge": URL}, "capitals"),
        ({"GPU": URL}, "built-in"),
        ({"EDGE": ["http://me:s3cret@127.0.0.1/v2/models/m"]}, "a URL or a table"),
        ({"EDGE": "me:s3cret@127.0.0.1/v2/models/m"}, "must be like"),
        ({"EDGE": "http://me:s3cret@127.0.0.1:8000"}, "must be like"),
        ({"EDGE": "http://me:s3cret/x@127.0.0.1/v2/models/m"}, "%2F"),
        ({"EDGE": "http://localhost:1/s3cret@127.0.0.1/v2/models/m"}, "%2F"),
        ({"EDGE": f"{URL}?token=s3cret"}, "must be like"),
        ({"EDGE": {"streams": 2}}, "'url' is missing"),
        ({"EDGE": {"url": URL, "token": "s3cret"}}, "did you mean 'token_env'"),
        ({"EDGE": {"url": URL, "token_env": "s3cret-1"}}, "not the token itself"),
        ({"EDGE": {"url": URL.replace("//", "//me:s3cret@"), "token_env": "T"}}, "not both"),
        ({"EDGE": {"url": URL, "streams": 0}}, "from 1 to 1,024"),
        ({"EDGE": {"url": URL, "formats": ["fp16"]}}, "did you mean 'FP16'"),
        ({"EDGE": {"url": URL, "formats": []}}, "must be a list"),
    ],
)
def test_a_mistake_is_named_without_its_secret(remotes, cause):
    with pytest.raises(evo.ConfigError, match=cause) as caught:
        evo.Runtime(remotes=remotes)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_a_syntax_error_does_not_quote_a_password(tmp_path):
    config = tmp_path / "evo.yaml"
    config.write_text('runtime:\n  remotes:\n    EDGE: "http://me:s3cret@127.0.0.1/v2/models/m\n')
    with pytest.raises(evo.ConfigError, match="line 3, column 11") as caught:
        evo.load_config(config)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_settings_survive_pickling():
    url = URL.replace("//", "//me:s3cret@")
    runtime = evo.Runtime(remotes={"EDGE": {"url": url, "streams": 3, "formats": "I8"}})
    assert remotes_of(pickle.loads(pickle.dumps(runtime))) == remotes_of(runtime)
    assert "s3cret" not in repr(remotes_of(runtime))


def test_a_ray_engine_keeps_the_remotes(server, double):
    runtime = evo.Runtime(remotes={"EDGE": server.url})
    with evo.RayEngine(double, devices="FP32:EDGE", runtime=runtime)._engine as engine:
        assert engine.infer(floats(1)).device == "EDGE"


def test_the_plan_follows_the_table_and_never_simulates(server, open_engine):
    remote = {"url": server.url, "streams": 3, "formats": ["FP16"]}
    with open_engine("FP16:EDGE", remote, run_mode="throughput", simulate="always") as engine:
        [device] = engine.plan.devices
    assert (device.backend, device.streams, device.simulated) == ("remote", 3, False)
    with pytest.raises(evo.FormatError, match="EDGE does not support FP32, only FP16"):
        open_engine("FP32:EDGE", remote)


def test_what_a_remote_cannot_do_is_refused(server, open_engine, double):
    with pytest.raises(evo.ConfigError, match="split_at cannot give layers to EDGE"):
        open_engine("FP32:CPU,EDGE", split_at=["y"])
    with pytest.raises(evo.DeviceError, match="EDGE is one remote device"):
        open_engine("FP32:EDGE.1")
    runtime = evo.Runtime(remotes={"EDGE": server.url})
    with pytest.raises(evo.ConfigError, match="remote device, whose speed Evo cannot predict"):
        evo.estimate(double, "FP32:EDGE", runtime, shapes=(1,))
    assert not server.requests


def test_a_profile_of_the_same_name_serves_estimates_alone(server, double, tmp_path):
    profile = tmp_path / "edge.toml"
    profile.write_text('name="EDGE"\nformats=["FP32"]\nclock_mhz=1\nmacs_per_cycle={default=1}')
    runtime = evo.Runtime(profiles=[profile], remotes={"EDGE": server.url})
    assert "EDGE" in str(evo.estimate(double, "FP32:EDGE", runtime, shapes=(1,)))
    with evo.Engine(double, "FP32:EDGE", runtime=runtime) as engine:
        assert not engine.infer(floats(1)).simulated


@pytest.mark.slow
def test_the_commands_show_a_configs_remotes(server, double, tmp_path):
    config = tmp_path / "evo.toml"
    config.write_text(f"""
        [runtime.remotes]
        EDGE = "{server.url.replace("//", "//me:s3cret@")}"
        LOCKED = {{ url = "{server.url}", token_env = "EVO_TEST_UNSET" }}
        [engines.main]
        model = "{double}"
        devices = "FP32:CPU,EDGE"
    """)
    listed = evo_command("devices", "--config", config, "--json").stdout
    statuses = {row["name"]: row["status"] for row in json.loads(listed)["devices"]}
    assert (statuses["EDGE"], statuses["LOCKED"]) == ("real", "unavailable")
    checked = evo_command("check", "--config", config).stdout
    assert f"EDGE: Frames go to {redacted(server.url)} as binary tensors." in checked
    inspected = evo_command("inspect", "--devices", "FP32:EDGE", "--config", config).stdout
    assert "EDGE gets 1 layer, on remote." in inspected
    assert "s3cret" not in listed + checked + inspected


def test_tune_tries_a_configs_remote_and_writes_no_password(server, double, tmp_path):
    config, url = tmp_path / "evo.toml", server.url.replace("//", "//me:s3cret@")
    config.write_text(f"""
        runtime = {{ cpu_threads = 1, remotes.EDGE = "{url}" }}
        engines.twice.model = "{double}"
    """)
    done = evo_command("tune", "--config", config, "--shape", "4", "--seconds", "0.01", "--json")
    report = json.loads(done.stdout)
    rates = {each["settings"]["devices"]: each["fps"] for each in report["candidates"]}
    assert rates["FP32:EDGE"] and "cpu_threads(1)" in report["best"]["run_mode"]
    assert "[engines.twice]" in report["config"]

    stated = read_config(config)
    spec = stated.only.overridden(stated.runtime, devices="FP32:EDGE")
    with pytest.warns(evo.EvoWarning, match="password are left out"):
        config.write_text(config_text(spec, stated.runtime, tmp_path, "main"))
    assert "s3cret" not in config.read_text() + done.stdout
    with evo.load_config(config) as engines:
        assert engines["main"].infer(floats(1)).device == "EDGE"


def test_a_reload_follows_a_changed_url(server, double, tmp_path):
    config = tmp_path / "evo.toml"
    engine = f'[engines.main]\nmodel = "{double}"\ndevices = "FP32:EDGE"\n'
    config.write_text(f'[runtime.remotes]\nEDGE = "{server.url}"\n{engine}')
    with ScriptedServer() as other, evo.load_config(config) as engines:
        engines["main"].infer(floats(1))
        config.write_text(f'[runtime.remotes]\nEDGE = "{other.url}"\n{engine}')
        engines.reload()
        engines["main"].infer(floats(1))
        assert (server.inferences(), other.inferences()) == (1, 1)
