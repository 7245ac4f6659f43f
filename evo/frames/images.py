"""Reading image files, encoded bytes and PIL images into upright Frames."""

import io
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from evo._util import limits
from evo._util.text import redacted
from evo.errors import FrameError
from evo.frames import bit_depth, jpeg, pages, photo_formats
from evo.frames.frame import Frame
from evo.frames.reduced import MaxReduction, decode_reduced, reduction_factor

_CHECK_HEADER_ABOVE_BYTES = 2**24
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
_JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif"}
SUFFIXES = {*_JPEG_SUFFIXES, ".png", ".webp", ".bmp", ".tif", ".tiff"}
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


def has_pages(file: Path | bytes) -> bool:
    """Return whether an image holds several pictures, as a TIFF or an animation may."""
    try:
        if isinstance(file, Path) and (file.suffix.lower() in _JPEG_SUFFIXES or not file.is_file()):
            return False
        with _open(file) as stream:
            return pages.has_several(_read_header(stream, getattr(file, "name", "")))
    except (OSError, ValueError, FrameError):  # which is reported when it comes to be read
        return False


def read_pages(file: Path | bytes, name: str) -> Iterator[Frame | FrameError]:
    """Yield each of an image's pictures, or the error that came in its place."""
    try:
        if has_pages(file):
            yield from _decode_pages(file, name)
        else:
            yield decode_image(file if isinstance(file, bytes) else read_file(file), name)
    except FrameError as error:
        yield error
    except OSError as error:
        yield FrameError(f"Cannot read the image {name}: {error.strerror}.")


def decode_image(
    data: bytes, name: str = "The encoded image", max_reduction: MaxReduction | None = None
) -> Frame:
    """Decode one picture. With `max_reduction`, a large JPEG may give a `ReducedFrame`."""
    if size := jpeg.stored_size(data):
        check_size(*size, name)
        decode = partial(_decode_with_opencv, data, name, "JPEG")
        reduced = decode_reduced(data, size, max_reduction, decode) if max_reduction else None
        return reduced or decode()
    image = _read_header(io.BytesIO(data), name)
    if pages.has_several(image) and image.format != "HEIF":  # which names its main picture
        raise FrameError(
            f"{name} has several pages or frames, where one picture is expected. Read them all "
            "with evo.open_source or `evo run`, or save each as an image of its own."
        )
    if image.format in ("TIFF", "AVIF", "HEIF"):  # OpenCV would multiply a TIFF by its alpha
        return _decode_page(image, lambda: data, name)
    stated_bits = bit_depth.png_stated_bits(data) if image.format == "PNG" else None
    return _decode_with_opencv(data, name, image.format, stated_bits)


def decoded_pixels(data: bytes, name: str, max_reduction: MaxReduction | None) -> int:
    """Return how many pixels `decode_image` will give, going by the image's header."""
    if size := jpeg.stored_size(data):
        check_size(*size, name)
        factor = reduction_factor(size, max_reduction) if max_reduction else 1
        return size[0] * size[1] // factor**2
    image = _read_header(io.BytesIO(data), name)
    pages.has_several(image)  # which moves past a thumbnail
    return image.width * image.height


def _open(file: Path | bytes) -> IO[bytes]:
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


def _decode_pages(file: Path | bytes, name: str) -> Iterator[Frame | FrameError]:
    """Decode one picture at a time. An animation's frames get their times."""
    with _open(file) as stream:
        image, time = _read_header(stream, name), 0.0
        whole_file = cache(lambda: file if isinstance(file, bytes) else read_file(file))
        for index, problem in enumerate(pages.visit(image, name)):
            if problem:
                yield problem
                continue
            try:
                frame = _decode_page(image, whole_file, name)
            except FrameError as error:
                yield FrameError(f"Frame {index}: {error}")
                continue
            frame.index = index
            if "duration" in image.info:
                frame.time, time = time, time + image.info["duration"] / 1000
            yield frame


def _decode_page(image: Image.Image, whole_file: Callable[[], bytes], name: str) -> Frame:
    """Decode the open picture with Pillow, or with OpenCV if the low bytes that it drops matter."""
    # OpenCV scrambles separate 16-bit planes.
    is_deep = bit_depth.is_deep_colour(image) and not bit_depth.has_separate_planes(image)
    if image.format != "TIFF" or not is_deep:
        return from_pil(image, name)
    frame = _convert_pil(image, name)
    if frame.planes[0].max() >= bit_depth.DARK_BELOW:
        return frame
    bits = bit_depth.tiff_stated_bits(image)
    return _decode_with_opencv(whole_file(), name, "TIFF", bits, image.tell())


def _decode_with_opencv(
    data: bytes, name: str, kind: str | None, stated_bits: int | None = None, page: int = 0
) -> Frame:
    """Decode an image at its full size, as RGB."""
    # Unlike imread, imdecode refuses a truncated file. It applies the EXIF orientation.
    buffer, flags = np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH
    if page:
        pixels = next(iter(cv2.imdecodemulti(buffer, flags, range=(page, page + 1))[1]), None)
    else:
        pixels = cv2.imdecode(buffer, flags)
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
