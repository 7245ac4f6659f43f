import json
import signal
import subprocess
import sys

import pytest
from PIL import Image

import evo
from tests import clips
from tests.programs import evo_command
from tests.tasks.test_detect import ROWS, fixed


@pytest.fixture
def folder(tmp_path):
    fixed(tmp_path, ROWS.T)
    clips.write(tmp_path / "a.mp4", [clips.flat(0, 640, 320)] * 3, times=[0, 0.2, 1])
    Image.new("RGB", (640, 320)).save(tmp_path / "b.png")
    return tmp_path


def test_several_sources_are_reported_and_annotated(folder):
    (folder / "c.yuv").write_bytes(bytes(8 * 8 * 3))
    command = "run m.onnx a.mp4 b.png gone.mp4 --detect yolov8 --classes dog --json --annotate ."
    done = evo_command(*command.split(), "c.yuv", "--raw-size=8x8", "--raw-format=nv12", cwd=folder)
    records = [json.loads(line) for line in done.stdout.splitlines()]
    video = [
        (r["frame"], r["time"], r["value"][0]["box"]) for r in records if r["source"] == "a.mp4"
    ]
    assert video == [(n, time, [240, 120, 400, 200]) for n, time in enumerate([0, 0.2, 1])]
    assert [r["source"] for r in records if r["error"]] == ["gone.mp4"]
    assert (len(records), done.returncode) == (7, 1)

    drawn = [*evo.open_source(folder / "a-2.mp4"), *evo.open_source(folder / "b-2.png")]
    assert [frame.time for frame in drawn] == [0, 0.2, 1, None]
    for pixels in (frame.to_array("gray") for frame in drawn):
        assert pixels[200, 320] > 50 > pixels[160, 320]  # the box's edge, and its middle


def test_an_interrupt_leaves_whole_lines_and_a_playable_video(folder):
    clips.write(folder / "long.mp4", [clips.flat(0)] * 2000)
    command = [
        "-m",
        "evo",
        "run",
        "m.onnx",
        "long.mp4",
        "--live",
        "--detect",
        "yolov8",
        "--json",
        "--annotate",
        "out.mp4",
    ]
    # A background job inherits SIGINT ignored.
    settings = {"cwd": folder, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, **settings) as run:
        lines = [run.stdout.readline() for _ in range(3)]
        run.send_signal(signal.SIGINT)
        lines += run.stdout.readlines()
    assert run.returncode == 130
    assert all(json.loads(line)["error"] is None for line in lines)
    assert len(list(evo.open_source(folder / "out.mp4"))) >= 3
