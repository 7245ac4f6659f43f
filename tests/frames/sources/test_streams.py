"""Network streams: their time, their end, and their outages."""

import itertools
import socket
import subprocess
import threading
import time

import cv2
import psutil
import pytest

import evo
from evo.frames.sources import live, video
from evo.frames.sources.opening import UnopenedSource
from evo.frames.sources.source import read_next, utc_of
from tests import clips
from tests.fakes import until

JPEG = cv2.imencode(".jpg", clips.flat(128))[1].tobytes()
PART = b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(JPEG), JPEG)
PATTERN = "-f lavfi -i testsrc=s=64x48:r=10:d=4 -pix_fmt yuv420p -g 10"


def send_parts(count):
    def respond(request):
        request.begin("multipart/x-mixed-replace; boundary=x")
        request.wfile.write(PART * count)
        return True

    return respond


def read_all(source):
    """Return the frames and the errors' messages."""
    contents = [result.content for result in iter(lambda: read_next(source), None)]
    frames = [content for content in contents if isinstance(content, evo.Frame)]
    return frames, [str(content) for content in contents if isinstance(content, Exception)]


def test_a_live_stream_without_timestamps_goes_by_arrival(serve, monkeypatch):
    monkeypatch.setattr(video, "perf_counter", itertools.count(100, 7).__next__)
    with evo.open_source(serve(send_parts(5)), fps=2) as source:
        frame = next(frame for frame in source if frame.index % 5)
    assert frame.time % 28.001 == pytest.approx(7 * (frame.index % 5), abs=0.01)


def test_any_other_stream_without_timestamps_goes_by_fps(tmp_path, ffmpeg, serve):
    (tmp_path / "a.mjpeg").write_bytes(JPEG * 3)
    ffmpeg(f"{PATTERN} -frames:v 3 a.h264")
    raw = tmp_path / "a.h264"  # which states 10 frames a second
    for origin in tmp_path / "a.mjpeg", raw, serve(send_parts(3)):
        frames, _ = read_all(evo.open_source(origin, live=False, fps=4))
        assert [frame.time for frame in frames] == [0, 0.25, 0.5]
    assert [frame.time for frame in evo.open_source(tmp_path / "a.mjpeg")] == [0, 1 / 30, 2 / 30]
    assert [frame.time for frame in evo.open_source(raw)] == pytest.approx([0, 0.1, 0.2])


def test_time_does_not_go_back_after_a_burst_and_a_reconnect():
    def connect(closed):
        for seconds in 0, 500:
            yield evo.Frame(clips.flat(0), "rgb", time=seconds)

    contents = itertools.islice(live.read_with_reconnects("door", connect, threading.Event()), 5)
    times = [content.time for content in contents if isinstance(content, evo.Frame)]
    assert times == pytest.approx([0, 500, 500.001, 1000.001])


def test_a_live_frame_has_a_unix_time(tmp_path):
    path, before = clips.write(tmp_path / "a.mp4", [clips.flat(9)] * 3), time.time()
    with evo.open_source(path, live=True) as source:
        *_, last = source
        assert before <= utc_of(source, 0) < utc_of(source, last.time) <= time.time()
    assert utc_of(evo.open_source(path), 0) is None


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("states_its_size", [True, False])
def test_a_url_of_one_image_ends(tmp_path, serve, suffix, states_its_size):
    data = cv2.imencode(suffix, clips.flat(128))[1].tobytes()
    (tmp_path / "17").write_bytes(data)

    def respond(request):
        request.begin()
        return request.wfile.write(data)

    source = evo.open_source(f"{serve() if states_its_size else serve(respond)}/17")
    assert not source.live
    assert [frame.to_array("rgb")[0, 0, 0] for frame in source] == [128]


def test_a_url_of_a_file_without_a_duration_ends(tmp_path, serve):
    clips.write(tmp_path / "a.h264", [clips.flat(9)] * 6)
    source = evo.open_source(f"{serve()}/a.h264")
    assert not source.live
    assert len(list(source)) == 6


def send_without_a_length(*bodies):
    """Answer with each body in turn."""
    turns = itertools.cycle(bodies)

    def respond(request):
        request.begin()
        return request.wfile.write(next(turns))

    return respond


def clip_bytes(tmp_path, level):
    return clips.write(tmp_path / "a.h264", [clips.flat(level)] * 20).read_bytes()


def test_a_response_without_a_length_loses_no_frame_at_its_end(tmp_path, ffmpeg, serve):
    ffmpeg(f"{PATTERN} -c:v libx264 a.ts")
    url = serve(send_without_a_length((tmp_path / "a.ts").read_bytes()))
    frames, errors = read_all(evo.open_source(url, live=False))
    assert (len(frames), errors) == (40, [])


def test_a_camera_that_sends_a_burst_and_hangs_up_is_reconnected(tmp_path, serve):
    bursts = [clip_bytes(tmp_path, level) for level in (9, 200)]
    with evo.open_source(serve(send_without_a_length(*bursts))) as source:
        contents = (read_next(source).content for _ in itertools.count())
        error = next(content for content in contents if isinstance(content, Exception))
    assert "has ended. Reconnecting" in str(error)


def test_a_photo_over_the_download_limit_is_refused(tmp_path, serve, monkeypatch):
    cv2.imwrite(tmp_path / "a.tif", clips.flat(128))
    monkeypatch.setattr("evo.frames.sources.connection._MAX_DOWNLOAD_BYTES", 99)
    url = serve().replace("//", "//me:hunter2@")
    with pytest.raises(evo.FrameError, match=r"//\*\*\*@.* over the limit of 99 bytes"):
        next(evo.open_source(f"{url}/a.tif"))


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_an_image_whose_server_was_down_at_first_ends_too(tmp_path, serve, suffix):
    with evo.open_source(f"{serve()}/17") as source:
        (tmp_path / "new").write_bytes(cv2.imencode(suffix, clips.flat(128))[1].tobytes())
        (tmp_path / "new").rename(tmp_path / "17")
        frames, _ = read_all(source)
    assert len(frames) == 1


def test_a_url_of_a_missing_image_is_not_retried(serve):
    with pytest.raises(evo.FrameError, match="404"):
        evo.open_source(f"{serve()}/gone.jpg?size=large")


@pytest.mark.parametrize("lost", [None, 0, 2, 3])
def test_a_lost_hls_segment_is_an_error(tmp_path, ffmpeg, serve, lost):
    ffmpeg(f"-f lavfi -i sine=d=4 {PATTERN} -hls_time 1 -hls_playlist_type vod v.m3u8")
    (tmp_path / f"v{lost}.ts").unlink(missing_ok=True)
    frames, errors = read_all(evo.open_source(f"{serve()}/v.m3u8"))
    assert len(frames) == (40 if lost is None else 30)
    assert ["a segment could not be fetched" in error for error in errors] == [True] * (
        lost is not None
    )


def test_an_hls_segment_is_tried_again(ffmpeg, serve):
    ffmpeg(f"{PATTERN} -hls_time 1 -hls_playlist_type vod v.m3u8")
    failing = {"/v2.ts"}

    def fail_once(request):
        if request.path not in failing:
            return False
        failing.clear()
        request.send_error(503)
        return True

    assert len(list(evo.open_source(f"{serve(fail_once)}/v.m3u8"))) == 40


@pytest.mark.slow
def test_live_hls_is_live_paced_and_reports_a_gap(tmp_path, ffmpeg, serve, monkeypatch):
    ffmpeg(f"{PATTERN} -hls_time 1 -hls_list_size 0 -hls_flags omit_endlist v.m3u8")
    (tmp_path / "v2.ts").unlink()
    paced = []

    def record(frames, *_, **__):
        for content in frames:
            paced.append(content)
            yield content

    monkeypatch.setattr("evo.frames.sources.opening.pace_frames", record)
    with evo.open_source(f"{serve()}/v.m3u8", timeout=1) as source:
        assert source.live
        until(lambda: any("skips 1.0 s: a segment" in str(content) for content in paced))


def test_video_that_stops_while_audio_goes_on_is_an_outage(tmp_path, ffmpeg, serve):
    ffmpeg(
        "-f lavfi -i sine=d=60 -f lavfi -i testsrc=s=64x48:d=1 -pix_fmt yuv420p "
        "-c:v libx264 -tune zerolatency -b:a 64k a.ts"
    )
    data, left = (tmp_path / "a.ts").read_bytes(), threading.Event()

    def respond(request):
        request.begin()
        try:
            request.wfile.write(data[: 188 * 500])
            for start in range(188 * 500, len(data), 188 * 8):
                request.wfile.write(data[start : start + 188 * 8])
                time.sleep(0.02)
        finally:
            left.set()
        return True

    with evo.open_source(serve(respond), timeout=0.5) as source:
        contents = (read_next(source).content for _ in itertools.count())
        error = next(content for content in contents if isinstance(content, Exception))
    assert "has sent no video for 0.5 s" in str(error)
    assert left.wait(30)


def test_a_dead_camera_holds_up_no_other_source(tmp_path):
    path = clips.write(tmp_path / "a.mp4", [clips.flat(9)])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        sources = {"dead": UnopenedSource(url, {"timeout": 1e4}), "file": path}
        with evo.Pipeline(sources, id) as items:
            assert next(items).source == "file"
            silent.accept()[0].close()


def test_closing_does_not_wait_for_a_stalled_camera(monkeypatch):
    release, waits = threading.Event(), []

    def stall(closed):
        yield evo.Frame(clips.flat(0), "rgb")
        release.wait()

    source = live.LiveSource("door", stall)
    until(lambda: source.produced)
    monkeypatch.setattr(live, "perf_counter", lambda: time.perf_counter() + 1)
    monkeypatch.setattr(threading.Thread, "join", lambda thread, timeout: waits.append(timeout))
    source.close()
    release.set()
    assert waits == [0]


@pytest.mark.slow
def test_srt_keeps_its_passphrase_out_of_the_relays_arguments(ffmpeg, tmp_path):
    ffmpeg(f"-f lavfi -i sine=d=4 {PATTERN} -c:v libx264 a.ts")
    with socket.socket(type=socket.SOCK_DGRAM) as free:
        free.bind(("127.0.0.1", 0))
        server = f"srt://127.0.0.1:{free.getsockname()[1]}"
    url = f"{server}?passphrase=hunter2'hunter2"
    command = "ffmpeg -v quiet -nostdin -re -stream_loop 200 -i a.ts -c copy -f mpegts"
    with subprocess.Popen([*command.split(), f"{url}&mode=listener"], cwd=tmp_path) as camera:
        try:
            with evo.open_source(url) as source:
                contents = (read_next(source).content for _ in range(4))
                frame = next(content for content in contents if isinstance(content, evo.Frame))
                children = (x for x in psutil.Process().children() if x.pid != camera.pid)
                arguments = str([child.as_dict(["cmdline"]) for child in children])
        finally:
            camera.kill()
    assert (source.live, source.name, frame.width) == (True, f"{server}/***", 64)
    assert "pipe:1" in arguments
    assert "hunter2" not in arguments
