import itertools

import cv2
import numpy as np
import pytest
from skimage import data as photos

import evo
from evo._util.tensors import TensorSpec
from evo.frames.preprocessor import Preprocessor
from tests.clips import RANGES, SPACES, to_yuv

# Blurred, so that halving its chroma loses no more than rounding does.
PICTURE = cv2.GaussianBlur(photos.coffee(), (0, 0), 5)
AV_FORMATS = {"yuv444": "yuv444p", "nv12": "nv12", "i420": "yuv420p"}


def yuv_frame(rgb, pixel_format, space="bt601", range="limited", size=(400, 600)):
    """Converted by PyAV, left in its padded planes, and cut to `size`."""
    planes = []
    for number, plane in enumerate(to_yuv(rgb, AV_FORMATS[pixel_format], space, range).planes):
        height, width = size if plane.height == len(rgb) else [(side + 1) // 2 for side in size]
        width *= 2 if pixel_format == "nv12" and number else 1
        planes.append(np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:height, :width])
    return evo.Frame(tuple(planes), pixel_format, color_space=space, color_range=range)


def tensor(frame, **recipe):
    spec = TensorSpec("x", (1, 1 if recipe.get("color") == "gray" else 3, 96, 128), np.dtype("f"))
    return Preprocessor(evo.Preprocess(scale=1, **recipe), [spec])(frame)[0]


def assert_close(found, expected, mean=1.0, most=6):
    difference = abs(found.astype(float) - expected)
    assert found.shape == expected.shape
    assert difference.mean() <= mean
    assert difference.max() <= most


@pytest.mark.parametrize("size", [(400, 600), (301, 451)])
@pytest.mark.parametrize("kind", list(itertools.product(AV_FORMATS, SPACES, RANGES)), ids=str)
def test_every_pixel_format_gives_the_same_tensor(kind, size):
    rgb = PICTURE[: size[0], : size[1]]
    frame = yuv_frame(PICTURE, *kind, size)
    assert (frame.height, frame.width) == size
    assert_close(frame.to_array("bgr"), rgb[..., ::-1], most=9)
    for recipe in [
        {"color": "rgb", "fit": "letterbox", "pad": 114},
        {"color": "bgr", "fit": "center-crop", "interpolation": "cubic-antialias"},
        {"color": "gray", "interpolation": "area"},
        {"color": "yuv444"},
    ]:
        assert_close(tensor(frame, **recipe), tensor(evo.Frame(rgb, "rgb"), **recipe))


def test_a_yuv_model_gets_pyavs_bt601():
    expected = to_yuv(cv2.resize(PICTURE, (128, 96)), "yuv444p").to_ndarray()
    assert_close(tensor(evo.Frame(PICTURE, "rgb"), color="yuv444")[0], expected, mean=0.1, most=1)


@pytest.mark.parametrize("pixel_format", ["nv12", "i420"])
def test_packed_and_planar_frames_agree(pixel_format):
    packed = to_yuv(PICTURE, AV_FORMATS[pixel_format]).to_ndarray()
    expected = yuv_frame(PICTURE, pixel_format).to_array("rgb")
    padded = np.pad(packed, ((0, 0), (0, 40)))[:, :600]
    layouts = [packed, padded]
    if pixel_format == "nv12":
        layouts.append((padded[:400], padded[400:].reshape(200, 300, 2)))
    for layout in layouts:
        assert (evo.Frame(layout, pixel_format).to_array("rgb") == expected).all()
    assert (evo.Frame(packed, pixel_format).to_array(pixel_format) == packed).all()
    assert_close(evo.Frame(PICTURE, "rgb").to_array(pixel_format), packed, mean=0.3, most=2)


@pytest.mark.parametrize("pixel_format", ["rgb", "bgr", "gray", "yuv444", "nv12", "i420"])
@pytest.mark.parametrize(
    ("box", "rows", "columns"),
    [
        ((10.9, 20.2, 30.1, 40.0), slice(20, 40), slice(10, 31)),
        ((11, 21.5, 12, 44), slice(21, 44), slice(11, 12)),
        ((-5, 391, 1e9, 1e9), slice(391, 400), slice(0, 600)),
    ],
)
def test_crop_clips_and_rounds_outward(pixel_format, box, rows, columns):
    data = evo.Frame(photos.coffee(), "rgb").to_array(pixel_format)
    frame = evo.Frame(data, pixel_format, index=7)
    part = frame.crop(box)
    assert part.index == 7
    assert_close(part.to_array("rgb"), frame.to_array("rgb")[rows, columns], mean=0.05, most=1)


@pytest.mark.parametrize(
    "box", [(700, 0, 800, 9), (3.8, 9, 3.2, 20), (0, 0, np.nan, 5), (1, 2), None]
)
def test_a_box_without_pixels_is_an_error(box):
    with pytest.raises(evo.FrameError, match="box"):
        evo.Frame(PICTURE, "rgb").crop(box)


@pytest.mark.parametrize(
    ("data", "pixel_format", "message"),
    [
        (PICTURE / 255, "rgb", "uint8 .* not float64"),
        (PICTURE, "gray", r"got \(400, 600, 3\)"),
        (PICTURE[:0], "rgb", r"got \(0, 600, 3\)"),
        (PICTURE[..., 0], "nv12", r"\(h \* 3/2, w\)"),
        ((PICTURE[..., 0], PICTURE[..., 1]), "nv12", "and"),
        (PICTURE, "RGB", "did you mean 'rgb'"),
    ],
)
def test_pixels_that_do_not_fit_their_format(data, pixel_format, message):
    with pytest.raises(evo.FrameError, match=message):
        evo.Frame(data, pixel_format)
