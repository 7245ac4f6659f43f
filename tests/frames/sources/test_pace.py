"""Recordings and cameras, told apart by their pace."""

import hashlib
import re
import time
import types

import av
import pytest

import evo
from evo.frames.sources import pace
from evo.frames.sources.source import read_next
from tests.fakes import until

FPS = 10


def arrivals_at(speed, seconds, start=0.0):
    return [start + index / FPS / speed for index in range(int(seconds * FPS))]


@pytest.mark.parametrize(
    ("arrivals", "is_recording", "max_delay"),
    [
        pytest.param(arrivals_at(1, 100), False, 1, id="camera"),
        pytest.param(arrivals_at(1.01, 9000), False, 1, id="camera with a fast clock"),
        pytest.param([0] * 200 + arrivals_at(1, 100), False, 1.5, id="opening burst"),
        pytest.param(
            arrivals_at(1, 5) + [65] * 600 + arrivals_at(1, 9, 65), False, 1, id="catching up"
        ),
        pytest.param([index // 20 * 2 for index in range(900)], False, 4, id="camera in chunks"),
        pytest.param([0] * 400, True, 0, id="download"),
        pytest.param(arrivals_at(2, 25), True, 13, id="slow download"),
        pytest.param([0] * 50 + arrivals_at(9, 60, 3), True, 7, id="download with a pause"),
        pytest.param(arrivals_at(1, 5) + [5] * 400, True, 1, id="download with a slow start"),
    ],
)
def test_the_pace_tells_a_recording(monkeypatch, arrivals, is_recording, max_delay):
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr(pace, "perf_counter", lambda: clock.now)

    def receive():
        for index, clock.now in enumerate(arrivals):
            yield types.SimpleNamespace(size=1, index=index)

    check = pace.PaceCheck(receive(), 0, lambda packet: packet.index / FPS, lambda _: False)
    delays = [(packet.index, clock.now - arrivals[packet.index]) for packet in check]
    assert [index for index, _ in delays] == list(range(len(arrivals)))
    assert check.is_recording == is_recording
    assert max(delay for _, delay in delays) <= max_delay
    assert is_recording or max(delay for _, delay in delays[250:]) == 0


def encode(ffmpeg, tmp_path, seconds, name="a.ts", rate=FPS):
    source = f"-f lavfi -i testsrc=s=64x48:r={rate}:d={seconds} -pix_fmt yuv420p"
    codec = (
        "-f mpjpeg -pix_fmt yuvj420p" if name.endswith("mjpg") else "-c:v libx264 -tune zerolatency"
    )
    flags = "-flvflags no_duration_filesize" if name.endswith("flv") else ""
    ffmpeg(f"{source} {codec} {flags} {name}")
    return (tmp_path / name).read_bytes()


def send(data, is_up=lambda: True):
    def respond(request):
        if not is_up():
            return False
        request.begin()
        return request.wfile.write(data)

    return respond


@pytest.mark.parametrize("name", ["a.ts", "a.flv", "a.h264"])
@pytest.mark.parametrize("seconds", [4, 20, 40])
def test_a_recording_without_a_length_is_a_file(tmp_path, ffmpeg, serve, name, seconds):
    with evo.open_source(serve(send(encode(ffmpeg, tmp_path, seconds, name)))) as source:
        assert not source.live
        assert [frame.index for frame in source] == list(range(seconds * FPS))


@pytest.mark.parametrize("states_its_length", [False, True])
def test_a_recording_whose_server_was_down_at_first_waits_too(
    tmp_path, ffmpeg, serve, states_its_length
):
    data, is_up = encode(ffmpeg, tmp_path, 12), []
    url = serve() if states_its_length else serve(send(data, lambda: is_up))
    with evo.open_source(f"{url}/export") as source:
        is_up.append((tmp_path / "a.ts").rename(tmp_path / "export"))
        indices = []
        while result := read_next(source):
            if isinstance(result.content, evo.Frame):
                indices.append(result.content.index)
                time.sleep(0.002)
    assert (indices, source.dropped) == (list(range(120)), 0)


def send_chunks(data, ends):
    """Send `data` in chunked encoding, up to each of `ends` in turn. None is the whole of it."""

    def respond(request):
        end = ends.pop(0) if len(ends) > 1 else ends[0]
        request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        request.wfile.write(b"%x\r\n%s\r\n" % (len(data[:end]), data[:end]))
        return request.wfile.write(b"" if end else b"0\r\n\r\n") + 1

    return respond


@pytest.mark.parametrize("settings", [{}, {"live": False}, {"max_fps": FPS}])
@pytest.mark.parametrize(("frames", "kept"), [(200, 150), (60, 40)])
@pytest.mark.parametrize("is_cut_again", [True, False])
def test_a_chunked_recording_that_is_cut_between_frames_says_so(
    tmp_path, ffmpeg, serve, frames, kept, is_cut_again, settings
):
    data = encode(ffmpeg, tmp_path, frames // FPS)
    with av.open(tmp_path / "a.ts") as file:
        cut = [packet.pos for packet in file.demux()][kept]
    url, indices = serve(send_chunks(data, [cut] if is_cut_again else [cut, None])), []
    with (
        pytest.raises(evo.FrameError, match="cut short"),
        evo.open_source(url, **settings) as video,
    ):
        indices.extend(frame.index for frame in video)
    assert indices == list(range(kept))
    assert len(list(evo.open_source(serve(send_chunks(data, [None])), **settings))) == frames


@pytest.mark.parametrize("most", [3000, 10**9])
def test_a_recording_whose_index_is_at_its_end_is_read_in_ranges(tmp_path, ffmpeg, serve, most):
    ffmpeg("-f lavfi -i testsrc=s=64x48:r=10:d=3 -c:v rawvideo -pix_fmt rgb24 a.mov")
    data = (tmp_path / "a.mov").read_bytes()

    def respond(request):
        start = int(re.search(r"\d+", request.headers["Range"])[0])
        part = data[start : start + most]
        request.send_response(206)
        request.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(data)}")
        request.send_header("Content-Length", len(part))
        request.end_headers()
        return request.wfile.write(part)

    fetched, local = (list(evo.open_source(x)) for x in (serve(respond), tmp_path / "a.mov"))
    assert len(fetched) == 30
    assert all((a.planes[0] == b.planes[0]).all() for a, b in zip(fetched, local, strict=True))


def test_a_server_that_sends_bytes_but_no_video_times_out(tmp_path, ffmpeg, serve):
    data = encode(ffmpeg, tmp_path, 4)

    def respond(request):
        request.begin()
        request.wfile.write(data)
        while True:
            request.wfile.write(b"\x47\x1f\xff\x10" + bytes(184))  # padding
            time.sleep(0.01)

    with pytest.raises(evo.FrameError, match=r"no answer for 0\.5 s"):
        list(evo.open_source(serve(respond), live=False, timeout=0.5))


@pytest.mark.parametrize("algorithms", [["MD5"], ["SHA-256", "MD5"]])
def test_a_camera_may_ask_for_a_digest_of_its_password(tmp_path, ffmpeg, serve, algorithms):
    encode(ffmpeg, tmp_path, 1)

    def digest(*parts):
        return hashlib.new(algorithms[0].replace("-", ""), ":".join(parts).encode()).hexdigest()

    def respond(request):
        given = dict(re.findall(r'(\w+)="?([^",]+)', request.headers["Authorization"] or ""))
        middle = (given.get(name, "") for name in ("nonce", "nc", "cnonce", "qop"))
        if given.get("response") == digest(digest("me:door:pw"), *middle, digest("GET:/a.ts")):
            return False
        request.send_response(401)
        for algorithm in algorithms:
            challenge = f'Digest realm="door", nonce="1", qop="auth", algorithm={algorithm}'
            request.send_header("WWW-Authenticate", challenge)
        request.end_headers()
        return True

    assert len(list(evo.open_source(serve(respond).replace("//", "//me:pw@") + "/a.ts"))) == FPS


def play(path, rate, burst, connections):
    """Send a file's frames in real time, after a burst of the first ones."""
    data = path.read_bytes()
    starts = [part.start() for part in re.finditer(b"--ffmpeg", data)]
    if not starts:
        with av.open(path) as file:
            starts = [packet.pos for packet in file.demux() if packet.size]

    def respond(request):
        connections.append(began := time.monotonic())
        request.begin()
        for index, (start, end) in enumerate(zip([0, *starts[1:]], starts[1:], strict=False)):
            time.sleep(max(began + (index - burst) / rate - time.monotonic(), 0))
            request.wfile.write(data[start:end])
        return True

    return respond


@pytest.mark.slow
def test_a_camera_that_opens_with_a_burst_is_live(tmp_path, ffmpeg, serve):
    encode(ffmpeg, tmp_path, 60)
    with evo.open_source(serve(play(tmp_path / "a.ts", FPS, 120, []))) as source:
        until(lambda: source.produced > 120)
        assert source.live
        assert next(source).index >= 120


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.ts", "a.flv", "a.h264", "a.mjpg"])
def test_a_slow_camera_is_read_on_one_connection(tmp_path, ffmpeg, serve, name):
    encode(ffmpeg, tmp_path, 60, name, rate=2)
    connections = []
    with evo.open_source(serve(play(tmp_path / name, 2, 0, connections)), timeout=1.5) as source:
        next(frame for frame in source if frame.index >= 12)
    assert (source.live, len(connections)) == (True, 1)
