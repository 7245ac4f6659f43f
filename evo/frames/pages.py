"""Image files that hold several pictures: a TIFF's pages, and an animation's frames.

Thumbnails, transparency masks and the extra views in a phone's JPEG (MPO) do not count.
"""

import itertools
import re
from collections.abc import Iterator

from PIL import Image, TiffImagePlugin

from evo.errors import FrameError
from evo.frames import photo_formats

_IMAGEJ_STACK = re.compile(r"ImageJ=.*\nimages=(\d{1,9})\n")


def has_several(image: Image.Image) -> bool:
    """Return whether there is more than one picture, and leave the image open at its main one."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return bool(getattr(image, "is_animated", False)) and image.format != "MPO"
    first = [image.tell() for _ in itertools.islice(_visit_pages(image, ""), 2)]
    if len(first) < 2:
        image.seek(first[0] if first else 0)
    return len(first) > 1


def visit(image: Image.Image, name: str) -> Iterator[FrameError | None]:
    """Move to each picture in turn, and yield None, or an error if it cannot be opened."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        yield from _visit_pages(image, name)
        return
    for index in range(getattr(image, "n_frames", 1)):
        try:
            image.seek(index)
        except Exception as error:  # Pillow's decoders raise many kinds
            yield FrameError(f"{name} is truncated or damaged from frame {index} on: {error}.")
            return
        yield None


def _visit_pages(image: TiffImagePlugin.TiffImageFile, name: str) -> Iterator[FrameError | None]:
    count = stated = 0
    for page in itertools.count():
        problem = None
        try:
            image.seek(page)
        except EOFError:
            break
        except Exception as error:  # Pillow's header readers raise many kinds
            problem = FrameError(f"{name} has a truncated or unreadable page: {error}.")
        if image.tell() != page:  # the chain of pages is broken
            yield problem
            return
        if stack := _IMAGEJ_STACK.match(str(image.tag_v2.get(TiffImagePlugin.IMAGEDESCRIPTION))):
            stated = int(stack[1])
        if not photo_formats.is_preview(image):
            count += 1
            yield problem
    if count == 1 < stated:  # as ImageJ writes a stack of over 4 GB
        yield FrameError(
            f"{name} is an ImageJ stack of {stated:,} pictures, which lists only the first as a "
            "page. Save it as an OME-TIFF, or as an image sequence."
        )
