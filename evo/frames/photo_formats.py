"""Recognising HEIC, AVIF and camera raw files, in which a decoder may find a preview or a tile."""

import functools
import importlib.util
import re
from typing import IO

from PIL import Image, TiffImagePlugin

from evo._util.requirements import extra_advice
from evo.errors import FrameError

SIGNATURE_BYTES = 64
HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
RAW_PHOTO_SUFFIXES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef"),
    *(".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf"),
    *(".srw", ".x3f"),
}
RAW_PHOTO_ADVICE = "Evo does not develop raw photos; export them as JPEG, PNG or TIFF."
STILL_BRANDS = ("heic", "heix", "heim", "heis", "mif1", "mif2", "avif")
_HEIF_SEQUENCE_BRANDS = ("msf1", "hevc", "hevx")

# Canon's CR2, CR3 and CRW, then Fujifilm, Olympus, Panasonic, Sigma and Minolta. Other makers'
# files are TIFFs, which their tags give away.
_RAW_SIGNATURE = re.compile(
    rb"II\*\0.{4}CR\x02|.{4}ftypcrx |II.{4}HEAPCCDR"
    rb"|FUJIFILMCCD-RAW|IIR[OS]|MMOR|IIU\0|FOVb|\0MRM",
    re.DOTALL,
)
_NEW_SUBFILE_TYPE, _OLD_SUBFILE_TYPE, _DNG_VERSION = 254, 255, 50706
_REDUCED_OR_MASK, _OLD_REDUCED = 0b101, 2


def is_photo(head: bytes) -> bool:
    """Return whether a file's first bytes are those of a still HEIF or AVIF, a TIFF or a raw."""
    is_tiff = head.startswith(tuple(TiffImagePlugin.PREFIXES))
    return is_tiff or is_raw_photo(head) or major_brand(head) in STILL_BRANDS


def is_raw_photo(head: bytes) -> bool:
    return bool(_RAW_SIGNATURE.match(head))


def is_heif(head: bytes) -> bool:
    """Return whether a file's first bytes are those of a HEIF that is not an AVIF."""
    brands = head[: int.from_bytes(head[:4])]
    return major_brand(head) in STILL_BRANDS + _HEIF_SEQUENCE_BRANDS and b"avi" not in brands


def major_brand(head: bytes) -> str:
    """Return the brand of a file in the MP4 family, such as "heic", or "" for any other file."""
    return head[8:12].decode("latin-1") if head[4:8] == b"ftyp" else ""


def can_read_heif() -> bool:
    return importlib.util.find_spec("pi_heif") is not None


@functools.cache  # a folder may hold thousands of such photos
def heif_advice() -> str:
    """Return the sentence that says how to install the HEIC decoder."""
    return f"HEIC needs pi-heif: {extra_advice('heic')}."


def open_heif(file: IO[bytes], name: str) -> Image.Image:
    """Open a HEIF's primary picture, without adding a plugin to the host program's Pillow."""
    try:
        import pi_heif
    except ImportError:
        raise FrameError(f"Cannot read {name}. {heif_advice()}") from None
    image: Image.Image = pi_heif.HeifImageFile(file)
    return image


def raw_photo_error(name: str) -> FrameError:
    return FrameError(f"{name} is a camera's raw photo. {RAW_PHOTO_ADVICE}")


def check_not_preview(image: Image.Image, name: str) -> None:
    """Raise FrameError if an image is a raw photo, or a TIFF that is open at a thumbnail."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return
    if _DNG_VERSION in image.tag_v2:
        raise raw_photo_error(name)
    if is_preview(image):
        raise FrameError(
            f"{name} gives only a {image.width}x{image.height} preview, as raw photos do. "
            "Export the full picture as JPEG, PNG or TIFF."
        )


def is_preview(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Return whether the open page of a TIFF is marked as a thumbnail or a mask."""
    tags = image.tag_v2
    marked = tags.get(_NEW_SUBFILE_TYPE, 0) & _REDUCED_OR_MASK
    return bool(marked) or tags.get(_OLD_SUBFILE_TYPE) == _OLD_REDUCED
