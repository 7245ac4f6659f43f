from fractions import Fraction

import av
import numpy as np
import pytest

import evo
from tests import clips

ORANGE = (230, 120, 30)


def write_square(path, width, aspect, degrees=0, pixels="yuv420p", **tags):
    """A clip that plays at 128x96, with an orange 48x48 square at its top left."""
    picture = clips.flat(0, width, 96)
    picture[:48, : width * 48 // 128] = ORANGE
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"}, width=width, height=96)
        codec = stream.codec_context
        codec.pix_fmt, codec.sample_aspect_ratio = pixels, aspect
        codec.colorspace = clips.SPACES[tags.get("space", "bt601")]
        codec.color_range = clips.RANGES[tags.get("range", "limited")]
        stream.set_display_rotation(degrees)
        for _ in range(3):
            container.mux(stream.encode(clips.to_yuv(picture, pixels, **tags)))
        container.mux(stream.encode(None))
    return path


def assert_square(frame, degrees=0):
    upright = np.rot90(frame.to_array("rgb"), -degrees // 90)
    assert upright.shape == (96, 128, 3)
    orange = upright[..., 0] > 115
    assert [orange[:, 0].sum(), orange[0].sum()] == pytest.approx([48, 48], abs=1)
    np.testing.assert_allclose(upright[9, 9], ORANGE, atol=3)


@pytest.mark.parametrize("degrees", [0, 90, 180])
@pytest.mark.parametrize("width", [64, 96, 256])
def test_pixels_are_made_square_before_rotation(tmp_path, width, degrees):
    path = write_square(tmp_path / "a.mp4", width, Fraction(128, width), degrees)
    frames = list(evo.open_source(path))
    assert len(frames) == 3
    for frame in frames:
        assert_square(frame, degrees)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv422p", "yuv420p10le"])
@pytest.mark.parametrize("range", clips.RANGES)
@pytest.mark.parametrize("space", clips.SPACES)
def test_stretching_keeps_the_colours(tmp_path, pixels, space, range):
    path = write_square(tmp_path / "a.mkv", 64, Fraction(2), 0, pixels, space=space, range=range)
    assert_square(list(evo.open_source(path))[-1])


def test_a_change_of_mode_is_followed(tmp_path):
    parts = [write_square(tmp_path / f"{n}.h264", 128 // n, Fraction(n)) for n in (1, 2, 1)]
    (tmp_path / "all.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = list(evo.open_source(tmp_path / "all.h264"))
    assert len(frames) == 9
    for frame in frames:
        assert_square(frame)


def test_a_nearly_square_pixel_is_left_alone(tmp_path):
    with evo.open_source(write_square(tmp_path / "a.mp4", 128, Fraction(129, 128))) as source:
        assert_square(next(source))


def test_cover_art_is_not_video(tmp_path):
    with av.open(tmp_path / "a.flac", "w") as container:
        audio = container.add_stream("flac", 8000, layout="mono")
        cover = container.add_stream("png", width=64, height=48, pix_fmt="rgb24")
        cover.disposition = av.stream.Disposition.attached_pic.value
        container.mux(cover.encode(av.VideoFrame.from_ndarray(clips.flat(9), format="rgb24")))
        container.mux(cover.encode(None))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), layout="mono")
        silence.sample_rate = 8000
        container.mux(audio.encode(silence))
        container.mux(audio.encode(None))
    with pytest.raises(evo.FrameError, match="only a cover picture"):
        evo.open_source(tmp_path / "a.flac")
