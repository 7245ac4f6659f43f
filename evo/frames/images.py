"""Reading image files, encoded bytes and PIL images into upright Frames."""

import io
import os
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from evo._util import limits
from evo._util.text import redacted
from evo.errors import FrameError
from evo.frames import jpeg
from evo.frames.frame import Frame
from evo.frames.reduced import MaxReduction, decode_reduced

_CHECK_HEADER_ABOVE_BYTES = 2**24
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"}


def read_image(path: str | os.PathLike[str], max_reduction: MaxReduction | None = None) -> Frame:
    """Decode a file by its content, whatever its name says."""
    if isinstance(path, str) and "://" in path:
        raise FrameError(f"{redacted(path)} is a URL; read its frames with evo.open_source.")
    try:
        # Unbuffered: a buffered file makes a few more system calls, and each releases the GIL.
        with io.FileIO(path) as file:
            # The header comes first, so a huge file of another kind is never read whole.
            if os.fstat(file.fileno()).st_size > _CHECK_HEADER_ABOVE_BYTES:
                _read_header(file, str(path))
                file.seek(0)
            data = file.read()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FrameError(f"Cannot read the image {redacted(str(path))}: {reason}.") from None
    return decode_image(data, str(path), max_reduction)


def is_image(path: Path) -> bool:
    """Return whether a file starts with the header of an image that Evo can read."""
    try:
        with path.open("rb") as file:
            return file.seekable() and bool(_read_header(file, str(path)))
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
    if image.format == "TIFF":  # OpenCV would multiply its colours by their alpha
        return from_pil(image, name)
    return _decode_with_opencv(data, name, image.format)


def _decode_with_opencv(data: bytes, name: str, kind: str | None) -> Frame:
    """Decode an image at its full size, as RGB."""
    # Unlike imread, imdecode refuses a truncated file. It applies the EXIF orientation.
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    if pixels is None:
        raise FrameError(f"{name} is a truncated or damaged {kind} file.")
    return Frame(pixels, "rgb")


def from_pil(image: Image.Image, name: str | None = None) -> Frame:
    """Convert a PIL image to an upright, 8-bit Frame."""
    name = name or getattr(image, "filename", None) or "The PIL image"
    check_size(image.width, image.height, name)
    if image.mode in ("I", "F"):
        raise FrameError(f"{name} has 32-bit pixels of unknown range; scale them to 8 or 16 bits.")
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Pillow's own conversion clips these to white
            return Frame((np.asarray(image) >> 8).astype(np.uint8), "gray")
        if image.mode == "P":
            image = image.convert("RGBA")
        return Frame(np.asarray(image if image.mode == "RGB" else image.convert("RGB")), "rgb")
    except Exception as error:  # Pillow's decoders raise many kinds
        raise FrameError(f"{name} is truncated, damaged or closed: {error}.") from error


def _read_header(file: io.RawIOBase | io.BufferedIOBase, name: str) -> Image.Image:
    """Open an image without decoding its pixels, and check its format and size."""
    try:
        image = Image.open(file, formats=FORMATS)  # type: ignore[arg-type]
    except UnidentifiedImageError:
        file.seek(0)
        what = "not a JPEG, PNG, WebP, BMP or TIFF image" if file.read(1) else "empty"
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
