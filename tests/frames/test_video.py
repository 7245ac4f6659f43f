import functools
import http.server
import shutil
import socket
import subprocess
import threading
import traceback

import cv2
import numpy as np
import pytest

import evo
from tests import clips
from tests.clips import flat
from tests.fakes import until

ORANGE = (230, 120, 30)
NOISE = list(np.random.default_rng(0).integers(0, 256, (50, 48, 64, 3), np.uint8))


def colour_of(frame):
    return pytest.approx(frame.to_array("rgb")[9, 9].tolist(), abs=3)


@pytest.fixture
def server(tmp_path):
    """Serves tmp_path, and at /camera five frames of Motion JPEG for each connection."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/camera":
                return super().do_GET()
            jpeg = cv2.imencode(".jpg", flat(ORANGE[::-1]))[1].tobytes()
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=x")
            self.end_headers()
            head = f"--x\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            return self.wfile.write((head.encode() + jpeg + b"\r\n") * 5)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p", "yuv422p", "yuv420p10le"])
@pytest.mark.parametrize("range", clips.RANGES)
@pytest.mark.parametrize("space", clips.SPACES)
def test_colour_tags_are_honoured_and_yuv_stays_yuv(tmp_path, pixels, space, range):
    [frame] = evo.open_source(clips.write(tmp_path / "a.mp4", [flat(ORANGE)], pixels, space, range))
    assert frame.pixel_format == ("i420" if "420" in pixels else "yuv444")
    assert list(ORANGE) == colour_of(frame)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_is_applied(tmp_path, degrees, mirrored):
    picture = flat(0)
    picture[:16, :32] = 255
    path = clips.write(tmp_path / "a.mp4", [picture] * 2, degrees=degrees, hflip=mirrored)
    expected = np.rot90(picture, degrees // 90)[:, :: -1 if mirrored else 1]
    for frame in evo.open_source(path):
        np.testing.assert_allclose(frame.to_array("rgb"), expected, atol=2)


def test_uneven_timestamps_are_kept(tmp_path):
    path = clips.write(tmp_path / "10:30 é.MKV", NOISE[:3], times=[2, 2.1, 3])
    found = [(frame.index, round(frame.time, 3)) for frame in evo.open_source(path)]
    assert found == [(0, 0), (1, 0.1), (2, 1)]


def test_the_resolution_may_change_in_mid_stream(tmp_path):
    parts = [clips.write(tmp_path / f"{w}.h264", [flat(ORANGE, w)] * 2) for w in (64, 160)]
    (tmp_path / "both.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = list(evo.open_source(tmp_path / "both.h264"))
    assert [frame.width for frame in frames] == [64, 64, 160, 160]
    assert all(list(ORANGE) == colour_of(frame) for frame in frames)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_truncated_video_gives_its_frames_and_then_an_error(tmp_path, suffix):
    path, frames = clips.write(tmp_path / f"cut{suffix}", NOISE), []
    assert len(list(evo.open_source(path))) == 50
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(evo.FrameError, match=rf"cut\{suffix} is (truncated|damaged)"):
        frames.extend(evo.open_source(path))
    assert 20 < len(frames) < 26


@pytest.mark.parametrize("content", [None, b"", b"not a video"])
def test_an_unusable_video_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(evo.FrameError, match=r"bad\.mp4"):
        evo.open_source(tmp_path / "bad.mp4")


def test_raw_files(tmp_path):
    nv12 = evo.Frame(flat(ORANGE), "rgb").to_array("nv12").tobytes()
    (tmp_path / "a_64x48.nv12").write_bytes(nv12 * 2)
    assert [list(ORANGE)] * 2 == [colour_of(f) for f in evo.open_source(tmp_path / "a_64x48.nv12")]

    (path := tmp_path / "odd.yuv").write_bytes(bytes([235] * 15 + [128] * 12 + [0]))
    with pytest.raises(evo.ConfigError, match="raw video, so state"):
        evo.open_source(path)
    frames = evo.open_source(path, pixel_format="i420", width=5, height=3)
    assert (next(frames).to_array("rgb") == flat(255, 5, 3)).all()
    with pytest.raises(evo.FrameError, match="truncated, or its size is not 5x3"):
        next(frames)


def test_a_live_source_keeps_only_its_newest_frame(tmp_path):
    with evo.open_source(clips.write(tmp_path / "a.mp4", NOISE[:10]), live=True) as source:
        until(lambda: source.produced == 10)
        assert ([frame.index for frame in source], source.dropped) == ([9], 9)


def test_a_file_over_http_drops_nothing(tmp_path, server):
    clips.write(tmp_path / "a.mp4", NOISE)
    with evo.open_source(f"{server}/a.mp4") as source:
        assert (source.live, len(list(source))) == (False, 50)
    with pytest.raises(evo.FrameError, match="404"):
        evo.open_source(f"{server}/gone.mp4")


def test_an_http_camera_is_reconnected(server, caplog):
    with evo.open_source(f"{server}/camera") as source:
        frame = next(frame for frame in source if frame.index >= 5)
    assert list(ORANGE) == colour_of(frame)
    assert "Reconnecting in 0.25 s" in caplog.text


@pytest.mark.parametrize("scheme", ["rtsp", "rtsps", "http", "https", "rtmp"])
def test_a_silent_camera_times_out_and_its_password_never_shows(scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{scheme}://me:hunter2@127.0.0.1:{silent.getsockname()[1]}/hunter2?p=hunter2"
        with evo.open_source(url, timeout=0.2) as source, pytest.raises(evo.FrameError) as caught:
            next(source)
    assert f"{scheme}://***@127.0.0.1" in str(caught.value)
    assert "no answer for 0.2 s" in str(caught.value)
    assert "hunter2" not in repr(source) + "".join(traceback.format_exception(caught.value))


def test_a_missing_webcam_is_an_error():
    with evo.open_source(99) as source, pytest.raises(evo.FrameError, match=r"Cannot open .*99"):
        next(source)


def test_time_goes_on_where_two_recordings_were_joined(tmp_path):
    part = clips.write(tmp_path / "a.ts", NOISE[:3]).read_bytes()
    (tmp_path / "both.ts").write_bytes(part * 2)
    times = [frame.time for frame in evo.open_source(tmp_path / "both.ts")]
    assert times == pytest.approx(np.arange(6) / 25)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_avi_files(tmp_path):
    def avi(options):
        command = [
            "ffmpeg",
            "-v",
            "error",
            "-y",
            "-i",
            source,
            *options.split(),
            tmp_path / "a.avi",
        ]
        subprocess.run(command, check=True)
        return tmp_path / "a.avi"

    picture = flat(0)
    picture[:16] = 255
    source = clips.write(tmp_path / "a.mp4", [picture] * 50)
    times = [frame.time for frame in evo.open_source(avi("-c:v libx264 -bf 3"))]
    assert times == pytest.approx(np.arange(50) / 25)

    bottom_up = avi("-vf vflip -c:v rawvideo -pix_fmt bgr24 -flipped_raw_rgb 1")
    np.testing.assert_allclose(next(evo.open_source(bottom_up)).to_array("rgb"), picture, atol=3)

    bottom_up.write_bytes(bottom_up.read_bytes()[: bottom_up.stat().st_size // 2])
    errors = [str(item.error) for item in evo.Pipeline({"a": bottom_up}, id, errors="yield")]
    assert "is truncated" in errors[-1]
