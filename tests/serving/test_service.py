import json
import logging
import shutil
import socket

import pytest
from prometheus_client import generate_latest

import evo
from evo.cameras.camera import Camera
from evo.cameras.store.query import Query
from evo.cli.serve_setup import open_service
from evo.engine.engine import engine_core
from tests import clips
from tests.fakes import until
from tests.serving.sites import camera, open_site, write_site
from tests.test_reload import edit

FRAME = evo.Frame(clips.flat(0, 640, 320), "rgb")


def kinds(service, source):
    return [event.kind for event in service.events.store.events(Query(source))]


def metric(service, name, **labels):
    return service.metrics.registry.get_sample_value(f"evo_{name}", labels)


def test_a_camera_shows_its_state_and_gives_its_last_events_when_drained(tmp_path):
    with open_site(tmp_path, camera("door"), camera("clip", live=False)) as service:
        door, clip = service.cameras.values()
        until(lambda: kinds(service, "door") and clip.state == "ended")
        assert (door.state, door.problem) == ("up", None)
        assert (door.latest.frame.width, door.latest.tracks[0].label) == (640, "dog")
        assert door.counts == {"yard": {"enter": 1, "leave": 0}}
        assert metric(service, "camera_frames_total", camera="clip") == clip.stats().delivered == 38
        service.drain()
        assert (service.ready, kinds(service, "door")) == (False, ["enter", "leave"])
        assert service.engines["dogs"].infer(FRAME).value


def test_cameras_that_fail_harm_no_other_and_show_no_password(tmp_path, caplog, monkeypatch):
    update = Camera.update
    monkeypatch.setattr(
        Camera, "update", lambda self, *item: 1 / 0 if self.name == "bug" else update(self, *item)
    )
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"rtsp://ann:hunter2@127.0.0.1:{refusing.getsockname()[1]}/live"
        tables = camera("door"), camera("gate", url), camera("late", "b.mp4"), camera("bug")
        with open_site(tmp_path, *tables) as service:
            door, gate, late, bug = service.cameras.values()
            until(lambda: door.latest and gate.problem and late.has_given_up and bug.has_given_up)
            assert "b.mp4" in late.problem
            assert "ZeroDivisionError" in bug.problem
            up = [metric(service, "camera_up", camera=name) for name in service.cameras]
            assert up == [1, 0, 0, 0]
            metrics = generate_latest(service.metrics.registry).decode()
            assert "Camera 'gate' is down" in caplog.text
            assert "hunter2" not in gate.problem + caplog.text + metrics

            shutil.copy(tmp_path / "a.mp4", tmp_path / "b.mp4")
            assert service.reload()
            until(lambda: service.cameras["late"].state == "up")
            assert (service.cameras["door"], service.cameras["gate"]) == (door, gate)


def test_a_reload_restarts_only_the_cameras_that_it_must(tmp_path, caplog):
    caplog.set_level(logging.INFO, "evo")
    with open_site(tmp_path, camera("door"), camera("gate", zone="lawn")) as service:
        door = service.cameras["door"]
        until(lambda: kinds(service, "door") and kinds(service, "gate"))
        edit(service.origin, "lawn", "drive")
        edit(service.origin, "engines.spare", "engines.extra")
        assert service.reload()
        assert service.cameras["door"] is door
        assert "added engine 'extra'; removed engine 'spare'; replaced camera 'gate'" in caplog.text
        until(lambda: kinds(service, "gate") == ["enter", "leave", "enter"])
        metrics = generate_latest(service.metrics.registry).decode()
        assert [word in metrics for word in ("spare", "lawn", "drive")] == [False, False, True]

        edit(service.origin, '["dog"]', '["dog"], score = 0.1')
        assert service.reload()
        until(lambda: service.cameras["door"].latest)
        assert service.cameras["door"] is not door
        assert kinds(service, "door") == ["enter"]  # the visit goes on
        labels = {"camera": "door", "region": "yard"}
        assert metric(service, "camera_events_total", **labels, kind="enter") == 1
        until(lambda: metric(service, "zone_occupancy", **labels) == 1)
        assert metric(service, "camera_errors_total", camera="door") == 0


def test_a_camera_restarts_to_use_a_larger_budget_but_not_for_a_smaller(tmp_path, four_cores):
    config = write_site(tmp_path, camera("door"))
    edit(
        config,
        "[engines.dogs]",
        '[runtime]\ncpu_threads = 2\n[engines.dogs]\nrun_mode = "throughput"',
    )
    with open_service(None, {"config": config}) as service:
        engine, door = service.engines["dogs"], service.cameras["door"]
        for old, new in (2, 1), (1, 4):
            edit(config, f"cpu_threads = {old}", f"cpu_threads = {new}")
            assert service.reload()
            assert (service.engines["dogs"], engine.plan.cpu_threads) == (engine, new)
            assert (service.cameras["door"] is door) == (new == 1)


def test_an_engine_in_use_outlasts_a_reload_and_its_counters_go_on(tmp_path):
    with open_site(tmp_path) as service:
        with service.use("dogs") as old:
            edit(service.origin, '["dog"]', '["dog"], score = 0.1')
            assert service.reload()
            assert service.engines["dogs"] is not old
            assert old.infer(FRAME).value
        until(engine_core(old).admission.drained.is_set)
        service.engines["dogs"].infer(FRAME)
        assert metric(service, "engine_frames_total", engine="dogs", status="completed") == 2
        assert metric(service, "engine_latency_seconds_count", engine="dogs") == 2
        assert metric(service, "engine_pending_frames", engine="dogs") == 0
        with pytest.raises(KeyError, match="dogs"), service.use("dog"):
            pass


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [("live =", "lives =", "unknown key 'lives'"), ('engine = "dogs"', 'engine = "spare"', "door")],
)
def test_a_bad_camera_fails_the_whole_reload(tmp_path, caplog, old, new, reason):
    with open_site(tmp_path, camera("door")) as service:
        engines, cameras = service.engines, service.cameras
        edit(service.origin, '["dog"]', '["dog"], score = 0.1')
        edit(service.origin, old, new)
        assert not service.reload()
        assert "nothing has changed" in caplog.text
        assert reason in caplog.text
        assert (service.engines, service.cameras) == (engines, cameras)
        assert len(engine_core(engines["dogs"]).runtime.threads.engines) == 2
        assert metric(service, "reloads_total", status="failure") == 1
        assert metric(service, "last_reload_successful") == 0


def test_a_reload_that_changes_only_the_budget_says_so(tmp_path, double, caplog):
    caplog.set_level(logging.INFO, "evo")
    config = tmp_path / "evo.toml"
    config.write_text(f"[runtime]\ncpu_threads = 2\n[engines.m]\nmodel = {json.dumps(str(double))}")
    with open_service(None, {"config": config}) as service:
        if service.engines["m"].plan.cpu_threads < 2:
            pytest.skip("this machine has one core")
        edit(config, "cpu_threads = 2", "cpu_threads = 1")
        assert service.reload()
    assert "Reloaded: the budget is now 1 CPU thread." in caplog.messages


def test_an_engine_whose_only_device_is_down_is_logged(tmp_path, double, caplog):
    config = tmp_path / "evo.toml"
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"http://ann:hunter2@127.0.0.1:{refusing.getsockname()[1]}/v2/models/m"
        engine = f'[engines.m]\nmodel = {json.dumps(str(double))}\ndevices = "FP32:EDGE"'
        config.write_text(f'[runtime.remotes]\nEDGE = "{url}"\n{engine}')
        open_service(None, {"config": config}).close()
    assert "Engine 'm' cannot reach EDGE" in caplog.text
    assert "hunter2" not in caplog.text
