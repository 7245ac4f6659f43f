"""Against the real RTSP server that .ci/run starts, with ffmpeg as the cameras."""

import os
import subprocess
import time
from itertools import islice

import av
import pytest

import evo
from evo.frames.sources.source import read_next
from tests.fakes import until
from tests.programs import evo_command

pytestmark = pytest.mark.skipif(
    "EVO_TEST_RTSP" not in os.environ, reason="EVO_TEST_RTSP does not name an RTSP server"
)


class Camera:
    def __init__(self, colour):
        self.colour = colour
        self.url = f"rtsp://tester:hunter2@{os.environ['EVO_TEST_RTSP']}/{colour}"

    def start(self):
        command = f"""ffmpeg -v error -nostdin -re -f lavfi -i color={self.colour}:160x120:20:d=120
            -c:v libx264 -preset ultrafast -g 10 -pix_fmt yuv420p -f rtsp -rtsp_transport tcp"""
        self.process = subprocess.Popen([*command.split(), self.url])

    def is_published(self):
        try:
            av.open(self.url, options={"rtsp_transport": "tcp"}, timeout=10).close()
        except av.HTTPNotFoundError:
            return False
        return True

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def cameras():
    cameras = Camera("red"), Camera("blue")
    for camera in cameras:
        camera.start()
    try:
        for camera in cameras:
            until(camera.is_published)
        yield cameras
    finally:
        for camera in cameras:
            camera.stop()


@pytest.mark.slow
def test_one_camera_is_restarted_and_the_other_never_pauses(cameras, colours):
    red, blue = cameras
    engine = evo.Engine(colours, preprocess=evo.Preprocess(), postprocess=evo.Classify(1))
    sources = {"red": red.url, "blue": blue.url}
    seen = {"red": [], "blue": []}

    def read_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            item = next(items)
            assert item.error or item.value.value[0].label == item.source
            seen[item.source].append(item)

    def last_worked(name, frames):
        return sum(not item.error for item in seen[name][-frames:]) == frames

    with engine, evo.Pipeline(sources, engine.infer, errors="yield") as items:
        read_until(lambda: last_worked("red", 10) and last_worked("blue", 10))
        steady = len(seen["blue"])
        red.stop()
        read_until(lambda: seen["red"][-1].error and len(seen["blue"]) > steady + 40)
        assert "rtsp://***@" in str(seen["red"][-1].error)
        red.start()
        read_until(lambda: last_worked("red", 10))

    assert not any(item.error for item in seen["blue"][steady:])
    for name in seen:
        frames = [item.frame for item in seen[name] if item.frame]
        assert [frame.time for frame in frames] == sorted(frame.time for frame in frames)
        assert len(frames) + sum(item.dropped for item in seen[name]) == frames[-1].index + 1


@pytest.mark.slow
def test_the_command_writes_no_password(cameras, colours, tmp_path):
    flags = [
        "--color",
        "rgb",
        "--classify",
        "--limit",
        "5",
        "-o",
        "out.jsonl",
        "--annotate",
        "drawn",
        "--tensors",
        "raw",
    ]
    done = evo_command("run", colours, cameras[0].url, *flags, cwd=tmp_path)
    written = (tmp_path / "out.jsonl").read_text()
    assert written.count('"label": "red"') == 5
    assert "hunter2" not in f"{done.stdout}{done.stderr}{written}{list(tmp_path.rglob('*'))}"
    assert len(list(evo.open_source(*tmp_path.glob("drawn/*.mp4")))) == 5


@pytest.mark.slow
def test_max_fps_keeps_every_fourth_frame(cameras):
    with evo.open_source(cameras[0].url, max_fps=5) as source:
        contents = (read_next(source).content for _ in range(40))
        frames = list(islice((c for c in contents if isinstance(c, evo.Frame)), 6))
    assert [frame.index % 4 for frame in frames] == [0] * 6
    assert source.dropped <= frames[-1].index / 4  # the other three do not count as dropped
