"""Reading image files, encoded bytes and PIL images into upright Frames."""

import io
import os
from functools import partial
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from evo._util import limits
from evo._util.text import redacted
from evo.errors import FrameError
from evo.frames import bit_depth, jpeg, photo_formats
from evo.frames.frame import Frame
from evo.frames.notices import warn_about_file
from evo.frames.reduced import MaxReduction, decode_reduced, reduction_factor

_CHECK_HEADER_ABOVE_BYTES = 2**24
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"}
"""The suffixes of the images that Evo both reads and writes."""


def read_image(path: str | os.PathLike[str], max_reduction: MaxReduction | None = None) -> Frame:
    """Decode a file by its content, whatever its name says."""
    return decode_image(read_file(path), str(path), max_reduction)


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Return an image file's bytes."""
    if isinstance(path, str) and "://" in path:
        raise FrameError(f"{redacted(path)} is a URL; read its frames with evo.open_source.")
    try:
        # Unbuffered: a buffered file makes a few more system calls, and each releases the GIL.
        with io.FileIO(path) as file:
            # The header comes first, so a huge file of another kind is never read whole.
            if os.fstat(file.fileno()).st_size > _CHECK_HEADER_ABOVE_BYTES:
                _read_header(file, str(path))
                file.seek(0)
            return file.read()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FrameError(f"Cannot read the image {redacted(str(path))}: {reason}.") from None


def is_image(path: Path) -> bool:
    """Return whether a file is for `read_image`, and not for the video decoder.

    That includes photos that `read_image` refuses, of which FFmpeg would give a tile or a preview.
    """
    try:
        with path.open("rb") as file:
            if not file.seekable():
                return False
            head = file.read(photo_formats.SIGNATURE_BYTES)
            if photo_formats.is_photo(head):
                return True
            if photo_formats.major_brand(head):  # a video, or an animated AVIF or HEIF
                return False
            file.seek(0)
            return bool(_read_header(file, str(path)))
    except (OSError, ValueError, FrameError):
        return False


def decode_image(
    data: bytes, name: str = "The encoded image", max_reduction: MaxReduction | None = None
) -> Frame:
    """Decode an image. With `max_reduction`, a large JPEG may give a `ReducedFrame`."""
    if size := jpeg.stored_size(data):
        check_size(*size, name)
        decode = partial(_decode_with_opencv, data, name, "JPEG")
        reduced = decode_reduced(data, size, max_reduction, decode) if max_reduction else None
        return reduced or decode()
    image = _read_header(io.BytesIO(data), name)
    if photo_formats.seek_full_picture(image):
        warn_about_file(
            name,
            "several pages or frames",
            "Only one is read; save the others as images of their own, or as a video.",
        )
    # OpenCV reads only a TIFF's first page, and scrambles separate 16-bit planes.
    suits_opencv = image.tell() == 0 and not bit_depth.has_separate_planes(image)
    if image.format == "TIFF" and suits_opencv and bit_depth.is_deep_colour(image):
        return _decode_deep_tiff(image, data, name)
    if image.format in ("TIFF", "AVIF", "HEIF"):  # OpenCV would multiply a TIFF by its alpha
        return from_pil(image, name)
    stated_bits = bit_depth.png_stated_bits(data) if image.format == "PNG" else None
    return _decode_with_opencv(data, name, image.format, stated_bits)


def decoded_pixels(data: bytes, name: str, max_reduction: MaxReduction | None) -> int:
    """Return how many pixels `decode_image` will give, going by the image's header."""
    if size := jpeg.stored_size(data):
        check_size(*size, name)
        factor = reduction_factor(size, max_reduction) if max_reduction else 1
        return size[0] * size[1] // factor**2
    image = _read_header(io.BytesIO(data), name)
    photo_formats.seek_full_picture(image)
    return image.width * image.height


def _decode_deep_tiff(image: Image.Image, data: bytes, name: str) -> Frame:
    """Decode a 16-bit colour TIFF, with OpenCV if the low bytes that Pillow drops matter."""
    frame = _convert_pil(image, name)
    if frame.planes[0].max() >= bit_depth.DARK_BELOW:
        return frame
    return _decode_with_opencv(data, name, "TIFF", bit_depth.tiff_stated_bits(image))


def _decode_with_opencv(
    data: bytes, name: str, kind: str | None, stated_bits: int | None = None
) -> Frame:
    """Decode an image at its full size, as RGB."""
    # Unlike imread, imdecode refuses a truncated file. It applies the EXIF orientation.
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise FrameError(f"{name} is a truncated or damaged {kind} file.")
    if pixels.dtype == np.uint16:
        if kind == "PNG" and stated_bits:
            bit_depth.warn_if_png_is_ambiguous(pixels, stated_bits, name)
        pixels = bit_depth.to_eight_bits(pixels, stated_bits, name)
    return Frame(pixels, "rgb")


def from_pil(image: Image.Image, name: str | None = None) -> Frame:
    """Convert a PIL image to an upright, 8-bit Frame."""
    name = name or getattr(image, "filename", None) or "The PIL image"
    is_deep = bit_depth.is_deep_colour(image)  # which a PNG no longer says once it is loaded
    if is_deep and bit_depth.has_separate_planes(image) and image.info["compression"] == "raw":
        raise FrameError(  # Pillow would read each byte as a sample
            f"{name} has uncompressed 16-bit colour in separate planes, which Evo cannot read; "
            "save it interleaved or compressed."
        )
    frame = _convert_pil(image, name)
    if is_deep:
        bit_depth.warn_if_dark(int(frame.planes[0].max()) << 8 | 0xFF, name)
    return frame


def _convert_pil(image: Image.Image, name: str) -> Frame:
    photo_formats.check_not_preview(image, name)
    check_size(image.width, image.height, name)
    if image.mode in ("I", "F"):
        raise FrameError(f"{name} has 32-bit pixels of unknown range; scale them to 8 or 16 bits.")
    try:
        upright = ImageOps.exif_transpose(image)
        if upright.mode == "P":
            upright = upright.convert("RGBA")
        is_deep_gray = upright.mode.startswith("I;16")  # which Pillow's conversion clips to white
        keeps_mode = is_deep_gray or upright.mode == "RGB"
        pixels = np.asarray(upright if keeps_mode else upright.convert("RGB"))
    except Exception as error:  # Pillow's decoders raise many kinds
        raise FrameError(f"{name} is truncated, damaged or closed: {error}.") from error
    if is_deep_gray:
        stated_bits = bit_depth.tiff_stated_bits(image)
        return Frame(bit_depth.to_eight_bits(pixels, stated_bits, name), "gray")
    return Frame(pixels, "rgb")


def _read_header(file: IO[bytes], name: str) -> Image.Image:
    """Open an image without decoding its pixels, and check its format and size."""
    head = file.read(photo_formats.SIGNATURE_BYTES)
    file.seek(0)
    named_raw = Path(name).suffix.lower() in photo_formats.RAW_PHOTO_SUFFIXES
    if photo_formats.is_raw_photo(head) or (named_raw and photo_formats.is_photo(head)):
        raise photo_formats.raw_photo_error(name)
    try:
        if photo_formats.is_heif(head):
            image = photo_formats.open_heif(file, name)
        else:
            image = Image.open(file, formats=FORMATS)
    except FrameError:
        raise
    except UnidentifiedImageError:
        what = "not a JPEG, PNG, WebP, BMP, TIFF, AVIF or HEIC image" if head else "empty"
        raise FrameError(f"{name} is {what}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise FrameError(f"{name} has too many pixels; the limit is {limits.PIXELS:,}.") from None
    except Exception as error:  # Pillow's header readers raise many kinds
        raise FrameError(f"{name} is truncated or damaged: {error}.") from error
    check_size(image.width, image.height, name)
    return image


def check_size(width: int, height: int, name: str) -> None:
    """Raise FrameError if a picture has more pixels than the limit."""
    if width * height > limits.PIXELS:
        raise FrameError(f"{name} has {width}x{height} pixels; the limit is {limits.PIXELS:,}.")
