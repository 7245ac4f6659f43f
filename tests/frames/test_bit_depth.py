import warnings

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

import evo
from evo.frames.images import decode_image, from_pil, read_image

RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)
COLOURS = np.dstack([RAMP, RAMP.T, 255 - RAMP])


def deep(levels, bits):
    """The 8-bit levels at a greater depth, in the low bits."""
    return levels << (bits - 8) | 1


def save_png(path, samples, bits):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"sBIT", bytes([bits]))
    Image.fromarray(samples).save(path, pnginfo=chunks)
    return path


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("at_top", [False, True])
def test_a_pngs_significant_bits_are_used(tmp_path, bits, at_top):
    samples = deep(RAMP, bits) << (16 - bits if at_top else 0)
    frame = read_image(save_png(tmp_path / "a.png", samples, bits))
    assert (frame.to_array("gray") == RAMP).all()


def test_a_png_that_could_be_dark_instead_says_so(tmp_path):
    with pytest.warns(evo.EvoWarning, match="two ways"):
        frame = read_image(save_png(tmp_path / "a.png", RAMP << 4, 12))
    assert (frame.to_array("gray") == RAMP).all()


@pytest.mark.parametrize("levels", [RAMP, COLOURS], ids=["gray", "rgb"])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_tiffs_maximum_is_used(tmp_path, bits, levels):
    maximum, rotation = (281, "H", 1, 2**bits - 1), (274, "H", 1, 6)
    tifffile.imwrite(
        tmp_path / "a.tif", np.rot90(deep(levels, bits)), extratags=[maximum, rotation]
    )
    assert (read_image(tmp_path / "a.tif").planes[0] == levels).all()


def test_a_tiff_of_separate_planes_is_never_scrambled(tmp_path):
    samples = deep(COLOURS, 12).transpose(2, 0, 1)
    layout = {"photometric": "rgb", "planarconfig": "separate"}
    tifffile.imwrite(tmp_path / "a.tif", samples, **layout)
    with pytest.raises(evo.FrameError, match="save it interleaved"):
        read_image(tmp_path / "a.tif")
    tifffile.imwrite(tmp_path / "a.tif", samples, compression="zlib", **layout)
    with pytest.warns(evo.EvoWarning, match="12 bits"):
        assert (read_image(tmp_path / "a.tif").planes[0] == COLOURS >> 4).all()


def test_a_pgms_maximum_is_used(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 16 16 4095\n" + deep(RAMP, 12).astype(">u2").tobytes())
    [frame] = evo.open_source(tmp_path / "a.pgm")
    np.testing.assert_allclose(frame.to_array("gray"), RAMP, atol=1)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("levels", [RAMP, COLOURS], ids=["gray", "rgb"])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_an_unstated_depth_is_named_with_its_fix(tmp_path, suffix, levels, bits):
    path = tmp_path / f"a{suffix}"
    cv2.imwrite(path, deep(levels, bits))
    with Image.open(path) as image:
        for read, given in (read_image, path), (decode_image, path.read_bytes()), (from_pil, image):
            with pytest.warns(evo.EvoWarning, match=f"{bits} bits.* by {2 ** (16 - bits)},"):
                read(given)


def test_a_black_picture_gets_no_warning(tmp_path):
    cv2.imwrite(tmp_path / "a.png", 0 * COLOURS)
    assert not read_image(tmp_path / "a.png").planes[0].any()


def test_a_folder_of_them_does_not_flood(tmp_path):
    for number in range(20):
        cv2.imwrite(tmp_path / f"{number}.png", deep(RAMP, 12))
    with warnings.catch_warnings(record=True, action="default") as caught:
        assert len(list(evo.open_source(tmp_path))) == 20
    assert len(caught) == 4
    assert "More files in" in str(caught[-1].message)


def write_video(path, samples, pixel_format):
    picture = av.VideoFrame.from_ndarray(samples, format=pixel_format)
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", rate=25, width=16, height=16, pix_fmt=pixel_format)
        container.mux(stream.encode(picture))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_a_videos_stated_depth_is_used(tmp_path, bits):
    path = write_video(tmp_path / "a.mkv", deep(RAMP, bits), f"gray{bits}le")
    [frame] = evo.open_source(path)
    np.testing.assert_allclose(frame.to_array("gray"), RAMP, atol=1)


def test_a_videos_unstated_depth_is_named(tmp_path):
    path = write_video(tmp_path / "a.mkv", deep(RAMP, 12), "gray16le")
    with pytest.warns(evo.EvoWarning, match=r"a\.mkv has 16-bit.*12 bits"):
        list(evo.open_source(path))
