"""Reducing 16-bit samples to 8 bits, when the data may fill only 10, 12 or 14 of them."""

import struct

import numpy as np
from PIL import Image, TiffImagePlugin

from evo._util.tensors import Array
from evo.frames.notices import warn_about_file

DARK_BELOW = 64
"""A 16-bit picture whose top bytes are all below this fits in 14 bits."""

_PNG_SIGNATURE_BYTES = 8
_PNG_CHUNK_HEADER = struct.Struct(">I4s")  # the length of the content, and the type
_PNG_CHECKSUM_BYTES = 4
_TIFF_BITS_PER_SAMPLE, _TIFF_MAX_SAMPLE_VALUE, _TIFF_SMAX_SAMPLE_VALUE = 258, 281, 341
_TIFF_SEPARATE_PLANES = 2
_BITS_BY_MAXIMUM = {2**bits - 1: bits for bits in range(8, 16)}


def to_eight_bits(samples: Array, stated_bits: int | None, name: str) -> Array:
    """Keep the top 8 of the bits that the file says it uses, or else of all 16."""
    peak = int(samples.max())
    if stated_bits and 8 <= stated_bits < 16 and peak < 2**stated_bits:
        return (samples >> (stated_bits - 8)).astype(np.uint8)
    warn_if_dark(peak, name)
    return (samples >> 8).astype(np.uint8)


def warn_if_dark(peak: int, name: str) -> None:
    """Warn if the largest 16-bit sample fits in 14 bits. Evo does not guess the true depth."""
    if 0 < peak < DARK_BELOW << 8:
        bits = next(bits for bits in (8, 10, 12, 14) if peak < 2**bits)
        warn_about_file(
            name,
            "16-bit samples that use only the low bits",
            f"They fit in {bits} bits, so the model sees a dark or black picture. If it is "
            f"{bits}-bit data, multiply it by {2 ** (16 - bits)}, or save it with its true depth.",
        )


def png_stated_bits(data: bytes) -> int | None:
    """Return the significant bits in a PNG's sBIT chunk, which Pillow and OpenCV both ignore."""
    start = _PNG_SIGNATURE_BYTES
    while start + _PNG_CHUNK_HEADER.size < len(data):
        length, kind = _PNG_CHUNK_HEADER.unpack_from(data, start)
        start += _PNG_CHUNK_HEADER.size
        if kind == b"sBIT":
            return data[start]
        if kind == b"IDAT":
            break
        start += length + _PNG_CHECKSUM_BYTES
    return None


def warn_if_png_is_ambiguous(samples: Array, stated_bits: int, name: str) -> None:
    """Warn if a PNG that is read by its low bits could also be a dark one that uses its high bits.

    The standard puts the significant bits at the top, and many cameras put them at the bottom.
    """
    if not 8 <= stated_bits < 16 or not 0 < samples.max() < 2**stated_bits:
        return
    if not (samples & (2 ** (16 - stated_bits) - 1)).any():
        warn_about_file(
            name,
            "an sBIT chunk that can be read in two ways",
            f"It is read as {stated_bits}-bit data in the low bits. If it is a very dark 16-bit "
            "picture, save it without sBIT.",
        )


def tiff_stated_bits(image: Image.Image) -> int | None:
    """Return the bits that a TIFF's samples use, by its tags, or None for another kind of image."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return None
    for tag in _TIFF_MAX_SAMPLE_VALUE, _TIFF_SMAX_SAMPLE_VALUE:
        maximum = np.max(image.tag_v2.get(tag, 0))
        if maximum in _BITS_BY_MAXIMUM:  # any other value is a statistic of this one picture
            return _BITS_BY_MAXIMUM[maximum]
    return int(np.max(image.tag_v2.get(_TIFF_BITS_PER_SAMPLE, 1)))


def has_separate_planes(image: Image.Image) -> bool:
    """Return whether an image is a TIFF that stores each channel by itself."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    return bool(image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == _TIFF_SEPARATE_PLANES)


def is_deep_colour(image: Image.Image) -> bool:
    """Return whether Pillow will keep only the top byte of an image's 16-bit colour samples."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(_TIFF_BITS_PER_SAMPLE, ())
    return any(";16B" in str(tile.args) for tile in getattr(image, "tile", ()))
