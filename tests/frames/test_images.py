import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from skimage import data as photos

import evo
from evo.frames.images import FORMATS, decode_image, from_pil, read_image

CAT = Image.fromarray(photos.chelsea()[::4, ::4])


def encoded(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def by_every_route(data, folder):
    (path := folder / "写真 é.JPG").write_bytes(data)
    frames = read_image(path), decode_image(data), from_pil(Image.open(io.BytesIO(data)))
    return [frame.to_array("rgb").astype(int) for frame in frames]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied(tmp_path, format, orientation):
    tagged = CAT.copy()
    tagged.getexif()[274] = orientation
    data = encoded(
        CAT, format, exif=tagged.getexif(), **{"quality": 95} if format != "TIFF" else {}
    )
    for pixels in by_every_route(data, tmp_path):
        assert abs(pixels - ImageOps.exif_transpose(tagged)).mean() < 4


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *[(mode, "PNG") for mode in ("1", "L", "LA", "P", "RGBA")],
        *[(mode, "TIFF") for mode in ("L", "P", "RGBA", "CMYK")],
        *[("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "WEBP"), ("P", "BMP"), ("RGB", "BMP")],
    ],
)
def test_any_mode_gives_its_colours_without_alpha(tmp_path, mode, format):
    image = CAT.convert(mode)
    if mode.endswith("A"):
        image.putalpha(77)
    data = encoded(image, format)
    for pixels in by_every_route(data, tmp_path):
        assert abs(pixels - Image.open(io.BytesIO(data)).convert("RGB")).max() <= 2


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, mode, suffix):
    deep = np.asarray(CAT.convert(mode), np.uint16) * 257
    data = cv2.imencode(suffix, deep if mode == "L" else deep[..., ::-1])[1].tobytes()
    for pixels in by_every_route(data, tmp_path):
        assert (pixels == CAT.convert(mode).convert("RGB")).all()


def test_other_peoples_files(data, tmp_path):
    upright = read_image(data / "exif/Landscape_1.jpg").to_array("rgb")
    for path in (data / "exif").iterdir():
        for pixels in by_every_route(path.read_bytes(), tmp_path):
            assert abs(pixels - upright).mean() < 5
    for path in (data / "png").iterdir():
        by_opencv, _, by_pillow = by_every_route(path.read_bytes(), tmp_path)
        assert abs(by_opencv - by_pillow).max() <= 1


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, format):
    data = encoded(CAT, format)
    for length in 0, 5, 30, len(data) // 2, len(data) - 20:
        (tmp_path / "cut.jpg").write_bytes(data[:length])
        with pytest.raises(evo.FrameError, match=r"cut\.jpg is"):
            read_image(tmp_path / "cut.jpg")


def test_a_huge_image_is_refused_from_its_header():
    data = bytearray(encoded(CAT, "PNG"))
    data[16:24] = struct.pack(">II", 60_000, 60_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(evo.FrameError, match="the limit is 134,217,728"):
        decode_image(bytes(data))


def test_a_folder_is_read_in_natural_order_and_goes_on_after_a_bad_file(tmp_path):
    for width, name in enumerate(["a2.JPG", "A10.png", "b/1.webp", ".hidden.png", ".git/x.png"], 1):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (width, 1)).save(tmp_path / name)
    (tmp_path / "Thumbs.db").touch(), (tmp_path / "a1.png").touch()
    with pytest.warns(evo.EvoWarning, match="hidden file.*hidden folder.*Thumbs.db"):
        frames = evo.open_source(tmp_path)
    with pytest.raises(evo.FrameError, match=r"a1\.png is empty"):
        next(frames)
    assert [(frame.index, frame.width) for frame in frames] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"comment": b"\xff\xc0" * 9}])
@pytest.mark.parametrize("filler", [b"", b"\xff"])
def test_a_jpegs_size_is_checked_before_it_is_decoded(monkeypatch, options, filler):
    data = encoded(CAT, "JPEG", **options)
    data = data[:2] + filler + data[2:]
    assert decode_image(data).width == CAT.width
    monkeypatch.setattr("evo._util.limits.PIXELS", CAT.width * CAT.height - 1)
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(evo.FrameError, match=f"{CAT.width}x{CAT.height} pixels"):
        decode_image(data)
