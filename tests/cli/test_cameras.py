import csv
import json
import re
import signal
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import evo
from evo.cli import app
from tests import clips
from tests.programs import evo_command
from tests.tasks.test_detect import ROWS, fixed

TABLE = "--zone=table=200,150,600,150,600,432,200,432"
YARD = "--zone=yard=100,100,500,100,500,300,100,300"
DOG = "run", "m.onnx", "a.mp4", "--detect=yolov8", "--classes=dog"
CONFIG = """
[runtime]
cpu_threads = 2

[engines.dogs]
model = "m.onnx"
postprocess = { task = "detect", decoder = "yolov8", classes = ["dog"] }

[engines.all]
model = "m.onnx"
postprocess = { task = "detect", decoder = "yolov8" }

[cameras.door]
source = "${CLIP}.mp4"
engine = "dogs"
motion = true
zones = { "=yard" = [[100, 100], [500, 100], [500, 300], [100, 300]] }

[cameras.back]
source = "a.mp4"
engine = "all"
max_fps = 5
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model that finds a dog at (240, 120, 400, 200) in every frame, a video, and a config."""
    fixed(tmp_path, ROWS.T)
    times = [number / 10 for number in range(20)]
    clips.write(tmp_path / "a.mp4", [clips.flat(0, 640, 320)] * 20, times=times)
    (tmp_path / "evo.toml").write_text(CONFIG)
    monkeypatch.setenv("CLIP", "a")
    return tmp_path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_yolox(data, folder, video, *flags):
    model, video = data / "models/yolox_nano.onnx", data / "video" / video
    options = "--detect=yolox", "--json", "--events=e.jsonl"
    done = evo_command("run", model, video, *options, *flags, cwd=folder)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], read_lines(folder / "e.jsonl")


@pytest.mark.parametrize(("flag", "frames"), [("--max-fps=2.5", 349), ("--motion", 1394)])
@pytest.mark.slow
def test_six_people_visit_the_table(data, tmp_path, flag, frames):
    rows, events = run_yolox(data, tmp_path, "people.mp4", "--classes=person", TABLE, flag)
    assert [event["kind"] for event in events] == ["enter", "leave"] * 6
    entered = [event["time"] for event in events[::2]]
    tolerance = 1 if flag == "--motion" else 2  # an id takes two sightings, here 0.4 s apart
    assert entered == pytest.approx([6.4, 22.9, 50.7, 74.6, 92.6, 123.8], abs=tolerance)
    inferred = sum(not row.get("skipped") for row in rows)
    assert len(rows) == frames
    assert inferred <= frames / 2 if flag == "--motion" else inferred == frames


@pytest.mark.parametrize(
    "flags",
    [
        "--line=gate=0,216,768,216",
        "--line=gate=0,0.5,1,0.5 --max-fps=5",
        "--line=gate=0,20,768,20 --max-fps=5",
    ],
)
@pytest.mark.slow
def test_four_cars_cross_the_line(data, tmp_path, flags):
    _, events = run_yolox(data, tmp_path, "cars.mp4", *flags.split())
    events.sort(key=lambda event: event["time"])
    assert [event["kind"] for event in events] == ["out", "in", "out", "in"]


def test_a_configs_cameras_run_on_their_own_engines(folder):
    command = "run --config evo.toml --events e.csv -o rows.parquet --annotate drawn"
    done = evo_command(*command.split(), cwd=folder)
    assert done.returncode == 0, done.stderr
    assert re.search(r"door +20 +20 +0 +17 .*\nback +10 +10 +0 +0 ", done.stderr)
    assert re.search(r"door +=yard +1 enter, 1 leave", done.stderr)
    with (folder / "e.csv").open(encoding="utf-8-sig") as file:
        events = [(row["name"], row["kind"], row["seconds"]) for row in csv.DictReader(file)]
    assert events == [("'=yard", "enter", ""), ("'=yard", "leave", "1.9")]
    rows = pq.read_table(folder / "rows.parquet").to_pylist()
    assert {(row["source"], row["value"][0]["id"]) for row in rows} == {("door", 1), ("back", None)}
    assert sum(row["skipped"] for row in rows) == 17
    *_, last = evo.open_source(folder / "drawn/door.mp4")
    pixels = last.to_array("gray")
    assert min(pixels[300, 300], pixels[200, 320]) > 50 > pixels[250, 300]  # the zone and the box


def test_a_limit_ends_the_open_visits(folder):
    evo_command(*DOG, YARD, "--limit=5", "--events=e.jsonl", "--output=rows.csv", cwd=folder)
    assert [event["seconds"] for event in read_lines(folder / "e.jsonl")] == [None, 0.4]
    with (folder / "rows.csv").open(encoding="utf-8-sig") as file:
        assert [(row["id"], row["x1"]) for row in csv.DictReader(file)] == [("1", "240.0")] * 5


@pytest.mark.slow
def test_ctrl_c_ends_the_open_visits_and_a_live_run_keeps_earlier_events(folder):
    clips.write(folder / "a.mp4", [clips.flat(0, 640, 320)] * 3, times=[0, 0.1, 100])
    (folder / "e.jsonl").write_text('{"kind": "earlier"}\n')
    command = sys.executable, "-m", "evo", *DOG, YARD, "--live", "--json", "--events=e.jsonl"
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        kinds = [event["kind"] for event in read_lines(folder / "e.jsonl")]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert kinds == ["earlier", "enter"]
    last = read_lines(folder / "e.jsonl")[-1]
    assert (last["kind"], last["utc"][-6:]) == ("leave", "+00:00")


@pytest.mark.slow
def test_masks_are_tracked_stored_and_drawn(data, tmp_path):
    with evo.open_source(data / "video/people.mp4") as frames:
        frame = next(frame for frame in frames if frame.index == 100)
    clips.write(tmp_path / "a.mp4", [frame.to_array("rgb")] * 2)
    model = data / "models/yolov8n-seg_320.onnx"
    command = (
        "a.mp4 --classes person --track -o rows.parquet --annotate b.mp4 --backend onnxruntime"
    )
    assert evo_command("run", model, *command.split(), cwd=tmp_path).returncode == 0
    [track] = pq.read_table(tmp_path / "rows.parquet").to_pylist()[1]["value"]
    assert (track["id"], track["mask"]["size"]) == (1, [432, 768])
    with evo.Engine(model, postprocess=evo.Segment(classes=["person"]), backend="onnxruntime") as e:
        tracks = evo.Tracker().update(e.infer(frame).value, 0)
    detections = evo.to_supervision(tracks)
    changed = (evo.draw(frame, tracks).to_array("bgr") != frame.to_array("bgr")).any(axis=2)
    assert detections.tracker_id.tolist() == [1]
    assert changed[detections.mask[0]].mean() > 0.99


def test_check_validates_cameras_without_opening_them(folder, monkeypatch):
    (folder / "evo.toml").write_text(CONFIG.replace("${CLIP}.mp4", "rtsp://me:${CLIP}@127.0.0.1/"))
    monkeypatch.setenv("CLIP", "hunter2")
    done = evo_command("check", "--config=evo.toml", cwd=folder)
    assert "is valid, with 2 engines and 2 cameras" in done.stdout
    assert "hunter2" not in done.stdout + done.stderr
    monkeypatch.delenv("CLIP")
    done = evo_command("check", "--config=evo.toml", cwd=folder)
    assert done.returncode == 2
    assert "camera 'door': source: the environment variable CLIP is not set" in done.stderr


def test_a_zone_outside_the_picture_fails_the_run(folder):
    done = evo_command(*DOG, "--zone=far=700,0,900,0,900,90", cwd=folder)
    assert "The zone 'far' of a.mp4 is outside the picture" in done.stderr
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--line=gate=0,216,768", "--line takes a name and pairs of x and y"),
        ("--track --ray=auto", "does not go with --track"),
        ("--track --events=e.jsonl", "add a --zone or a --line"),
        (f"{YARD} --events=a.mp4", "--events a.mp4 would overwrite an input"),
    ],
)
def test_flags_that_cannot_work_say_so(folder, monkeypatch, flags, message):
    monkeypatch.chdir(folder)
    with pytest.raises(evo.ConfigError, match=message):
        CliRunner().invoke(app, [*DOG, *flags.split()], catch_exceptions=False)
