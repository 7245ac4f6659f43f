import dataclasses
import socket
import threading
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import Image

import evo
from evo.cameras import scene
from evo.cameras.camera import Camera
from evo.cameras.cameras import Cameras
from evo.cameras.config import read_camera
from evo.cameras.settings import CameraSettings
from evo.pipeline.items import Item
from evo.tasks.detect import Detection
from tests import clips
from tests.specs import hosted
from tests.tasks.test_detect import ROWS, fixed

YARD = (("yard", ((100, 100), (500, 100), (500, 300), (100, 300))),)


@pytest.fixture
def engine(tmp_path):
    """An engine that finds one dog, at (240, 120, 400, 200), in every frame."""
    fixed(tmp_path, ROWS.T)
    task = evo.Detect("yolov8", classes=["dog"])
    with evo.Engine(tmp_path / "m.onnx", postprocess=task) as engine:
        yield hosted(engine)


@pytest.fixture
def settings(tmp_path):
    times = [number / 10 for number in range(20)]
    clips.write(tmp_path / "a.mp4", [clips.flat(0, 640, 320)] * 20, times=times)
    return CameraSettings(str(tmp_path / "a.mp4"), "a.mp4", "main", zones=YARD)


def kinds(updates):
    return [(event.source, event.kind) for update in updates for event in update.events]


def test_a_visit_ends_with_its_source_and_still_frames_are_skipped(engine, settings):
    with Cameras([Camera("door", dataclasses.replace(settings, motion=True), engine)]) as cameras:
        *frames, last = cameras
    assert kinds([*frames, last]) == [("door", "enter"), ("door", "leave")]
    assert (last.ended, last.events[0].seconds, last.events[0].utc) == (True, 1.9, None)
    assert last.counts == {"yard": {"enter": 1, "leave": 1}}
    assert [update.skipped for update in frames] == [False] * 3 + [True] * 17
    assert {track.id for update in frames for track in update.tracks} == {1}
    assert (cameras.stats()["door"].skipped, engine.stats().completed) == (17, 3)


def test_a_live_camera_closed_by_another_thread_gives_its_leave_with_utc(engine, settings):
    live = dataclasses.replace(settings, source_options=(("live", True),))
    with Cameras([Camera("door", live, engine)]) as cameras:
        first = next(cameras)
        closer = threading.Thread(target=cameras.close)
        closer.start(), closer.join()
        [last] = cameras
    assert kinds([first, last]) == [("door", "enter"), ("door", "leave")]
    assert abs(datetime.now(UTC) - datetime.fromisoformat(last.events[0].utc)).seconds < 600


def test_only_a_long_outage_ends_a_visit(engine, settings, monkeypatch):
    camera = Camera("door", settings, engine)

    def update(now, is_up):
        monkeypatch.setattr(scene, "perf_counter", lambda: now)
        if not is_up:
            return camera.update(Item("door", None, None, None, evo.FrameError("Down."), 0), None)
        frame = evo.Frame(clips.flat(0, 640, 320), "rgb", time=now)
        return camera.update(Item("door", 0, frame, engine.infer(frame), None, 0), None)

    steps = (0, True), (0.5, False), (1, True), (30, False), (33, True), (40, False), (64, False)
    events = [[event.kind for event in update(*step).events] for step in steps]
    assert events == [["enter"], [], [], [], [], [], ["leave"]]
    assert (camera.outage, camera.outages) == ("Down.", 3)
    update(65, True)
    assert [(event.kind, event.id) for event in update(65.1, True).events] == [("enter", 2)]
    assert camera.outage is None


def test_a_files_damaged_frame_ends_no_visit_however_slow_the_run(engine, settings, monkeypatch):
    camera = Camera("door", settings, engine)
    with evo.open_source(settings.source) as source:
        frame = next(source)
        assert camera.update(Item("door", 0, frame, engine.infer(frame), None, 0), source).events
        monkeypatch.setattr(scene, "perf_counter", lambda: float("inf"))
        damaged = Item("door", None, None, None, evo.FrameError("Damaged."), 0)
        assert camera.update(damaged, source).events == []


def test_a_dead_cameras_error_shows_no_variables_value(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter@2")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        source = f"rtsp://me:${{SECRET}}@127.0.0.1:{closed.getsockname()[1]}/${{KEY}}"
        monkeypatch.setenv("KEY", "hunter3")
        settings = read_camera({"source": source}, tmp_path, ["main"])
        with Cameras([Camera("door", settings, engine)]) as cameras:
            message = str(next(cameras).error)
    assert "rtsp://***@127.0.0.1" in message
    assert "hunter" not in message
    assert "encode" not in message


def test_a_zone_outside_the_picture_stops_its_camera_alone(engine, settings):
    far = dataclasses.replace(settings, zones=(("far", ((700, 0), (900, 0), (900, 90))),))
    around = (("all", ((-9, -9), (999, -9), (999, 999), (-9, 999))),)
    wide = dataclasses.replace(settings, zones=around)
    with pytest.warns(evo.EvoWarning, match="zone 'all' of good is partly outside"):
        updates = list(Cameras([Camera("bad", far, engine), Camera("good", wide, engine)]))
    [error] = [str(update.error) for update in updates if update.error]
    assert error.startswith("The zone 'far' of bad is outside the picture, which is 640x320")
    assert [update.source for update in updates if update.result] == ["good"] * 20


@pytest.mark.parametrize("motion", [False, True])
@pytest.mark.parametrize("zones", [YARD, (("yard", ((0.4, 0.5), (0.6, 0.5), (0.5, 0.9))),)])
def test_a_change_of_size_neither_ends_a_visit_nor_stops_the_camera(
    engine, tmp_path, zones, motion
):
    folder = tmp_path / "frames"
    folder.mkdir()
    for number, width in enumerate([640] * 5 + [80] * 5 + [1920] * 5):
        Image.new("RGB", (width, width // 2)).save(folder / f"{number:02}.png")
    settings = CameraSettings(str(folder), "a", "main", (("fps", 5),), motion, zones=zones)
    camera = Camera("door", settings, engine)
    *frames, last = Cameras([camera])
    assert [(t.id, t.box[2] / u.frame.width) for u in frames for t in u.tracks] == [(1, 0.625)] * 15
    assert (last.counts["yard"]["enter"], last.events[0].seconds) == (1, 2.8)
    assert camera.has_changed_size


def test_tasks_without_boxes_are_refused(settings, colours):
    with evo.Engine(colours) as engine, pytest.raises(evo.ConfigError, match="need boxes"):
        Camera("door", settings, hosted(engine))


def test_each_id_has_a_colour_and_a_lines_arrow_points_in():
    boxes = [Detection((x, 60, x + 50, 100), 0.9, 0, "person") for x in (20, 220)]
    tracks = evo.Tracker().update(boxes, 0)
    frame = evo.Frame(np.zeros((300, 400), np.uint8), "gray")
    pixels = evo.draw(frame, [*tracks, evo.Line("gate", (0, 200), (400, 200))]).to_array("rgb")
    assert len({tuple(pixels[100, x]) for x in (45, 145, 245)}) == 3
    assert pixels[210, 200].any()
    assert not pixels[190, 200].any()
