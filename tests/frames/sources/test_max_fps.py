import av
import numpy as np
import pytest

import evo
from evo.frames.sources import av_frames, decoding
from tests import clips
from tests.fakes import until

PATTERN = "-f lavfi -i testsrc2=s=96x64:r=30:d=3 -pix_fmt yuv420p"
X265 = "-c:v libx265 -preset ultrafast -x265-params log-level=none:keyint=20"
ENCODINGS = {
    "plain.mp4": "-bf 0 -g 20",
    "reordered.mp4": "-g 20 -x264-params bframes=3:b-adapt=0",
    "reordered.ts": "-g 20 -x264-params bframes=3:b-adapt=0",
    "open.mkv": "-g 18 -x264-params bframes=3:b-adapt=0:open-gop=1",
    "refresh.ts": "-g 20 -bf 0 -x264-params intra-refresh=1",
    "interlaced.ts": "-g 20 -flags +ildct",
    "open-hevc.mp4": X265,
    "closed-hevc.ts": f"{X265}:open-gop=0",
    "raw.h264": "-g 20",
    "mpeg4.avi": "-c:v mpeg4 -bf 2",
    "jpeg.avi": "-c:v mjpeg",
}


def described(frames):
    return [(f.index, round(f.time, 6), f.to_array("i420").tobytes()) for f in frames]


@pytest.fixture
def decoded(monkeypatch):
    """The pictures that came out of a decoder."""
    pictures, decode_all = [], decoding.decode_all

    def record(codec, packets):
        for picture in decode_all(codec, packets):
            pictures.append(picture)
            yield picture

    monkeypatch.setattr(decoding, "decode_all", record)
    return pictures


@pytest.mark.parametrize("name", ENCODINGS)
def test_the_frames_kept_are_those_of_a_full_decoding(tmp_path, ffmpeg, name):
    ffmpeg(f"{PATTERN} {ENCODINGS[name]} {name}")
    everything = described(evo.open_source(tmp_path / name))
    for max_fps, step in (0.5, 60), (2, 15), (5, 6), (10, 3), (30, 1), (100, 1):
        source = evo.open_source(tmp_path / name, max_fps=max_fps)
        kept = described(source)
        assert [frame[:2] for frame in kept] == [frame[:2] for frame in everything[::step]]
        assert kept == everything[::step]
        assert (source.produced, source.dropped) == (len(kept), 0)


def test_joined_recordings_keep_their_indices_and_times(tmp_path, ffmpeg):
    ffmpeg(f"{PATTERN} {ENCODINGS['reordered.ts']} -frames:v 50 a.ts")
    (path := tmp_path / "both.ts").write_bytes((tmp_path / "a.ts").read_bytes() * 2)
    everything = described(evo.open_source(path))
    kept = described(evo.open_source(path, max_fps=5))
    assert kept == everything[::6]


@pytest.mark.parametrize(
    ("name", "max_fps", "most"),
    [("jpeg.avi", 5, 15), ("plain.mp4", 0.5, 2), ("reordered.mp4", 5, 65)],
)
def test_frames_left_out_are_not_decoded_unless_needed(
    tmp_path, ffmpeg, decoded, name, max_fps, most
):
    ffmpeg(f"{PATTERN} {ENCODINGS[name]} {name}")
    kept = list(evo.open_source(tmp_path / name, max_fps=max_fps))
    assert len(kept) <= len(decoded) <= most


def test_uneven_timestamps_choose_the_frames(tmp_path):
    times = [0, 0.1, 0.9, 1.05, 1.1, 4.5, 4.6]
    path = clips.write(tmp_path / "a.mkv", [clips.flat(9)] * 7, times=times)
    items = list(evo.Pipeline({"a": evo.open_source(path, max_fps=1)}, id))
    found = [(item.index, round(item.frame.time, 3), item.dropped) for item in items]
    assert found == [(0, 0, 0), (3, 1.05, 0), (5, 4.5, 0)]


def test_raw_video_is_limited_too(tmp_path):
    (path := tmp_path / "a_2x2.nv12").write_bytes(bytes(6 * 10))
    assert [frame.index for frame in evo.open_source(path, fps=10, max_fps=2.5)] == [0, 4, 8]


def test_a_live_source_converts_only_the_frames_that_are_read(tmp_path, monkeypatch):
    path = clips.write(tmp_path / "a.mp4", [clips.flat(9)] * 8, "yuv422p")
    converted, to_frame = [], av_frames.to_frame
    monkeypatch.setattr(av_frames, "to_frame", lambda *a: converted.append(a) or to_frame(*a))
    with evo.open_source(path, live=True, max_fps=12.5) as source:
        until(lambda: source.produced == 4)
        assert ([frame.index for frame in source], source.dropped, len(converted)) == ([6], 3, 1)


def test_live_motion_jpeg_is_decoded_only_when_read(tmp_path, ffmpeg, decoded):
    ffmpeg(f"{PATTERN} -frames:v 8 -c:v mjpeg a.avi")
    with av.open(tmp_path / "a.avi") as container:
        *_, last = container.decode()
    with evo.open_source(tmp_path / "a.avi", live=True) as source:
        until(lambda: source.produced == 8)
        [frame] = source
    assert len(decoded) == 2  # the first frame always is
    np.testing.assert_array_equal(frame.planes[0], last.to_ndarray()[:64])


@pytest.mark.parametrize("max_fps", [0, -1, float("nan"), "5"])
def test_a_bad_max_fps_is_refused(max_fps):
    with pytest.raises(evo.ConfigError, match="max_fps"):
        evo.open_source("a.mp4", max_fps=max_fps)
