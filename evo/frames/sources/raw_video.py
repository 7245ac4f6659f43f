"""Reading of raw NV12 and I420 video files."""

import itertools
import re
from pathlib import Path

import numpy as np

from evo._util import checks, limits
from evo._util.options import advice
from evo.errors import ConfigError, FrameError
from evo.frames import planes
from evo.frames.frame import Frame
from evo.frames.images import check_size
from evo.frames.sources.source import FrameGenerator

RAW_SUFFIXES = {".nv12": "nv12", ".i420": "i420", ".yuv": None}


def raw_layout(
    path: Path, pixel_format: str | None, width: int | None, height: int | None
) -> tuple[str, int, int]:
    """Return a raw file's pixel format, width and height.

    The file has no header, so what is not given must be in its name, as in clip_1920x1080.nv12.
    """
    pixel_format = pixel_format or RAW_SUFFIXES.get(path.suffix.lower())
    sizes = re.findall(r"([0-9]+)x([0-9]+)", path.stem)
    if width is None and height is None and len(sizes) == 1:
        width, height = map(int, sizes[0])
    if pixel_format is None or width is None or height is None:
        options = advice(
            "pixel_format (nv12 or i420), width and height", "--raw-format and --raw-size"
        )
        raise ConfigError(
            f"{path} is raw video, so state its {options}, or name it like clip_1920x1080.nv12."
        )
    size = (
        checks.whole_number("width", width, 1, limits.SIDE),
        checks.whole_number("height", height, 1, limits.SIDE),
    )
    check_size(*size, str(path))
    return checks.choice("raw pixel format", pixel_format, planes.SUBSAMPLED), *size


def read_raw(
    path: Path, pixel_format: str, width: int, height: int, fps: float, space: str, range: str
) -> FrameGenerator:
    """Yield a raw file's frames, then an error if it does not end on a frame's boundary."""
    size = planes.packed_bytes(width, height)
    try:
        with path.open("rb") as file:
            for index in itertools.count():
                data = file.read(size)
                if len(data) < size:
                    break
                pixels = planes.unpack(np.frombuffer(data, np.uint8), pixel_format, width, height)
                yield Frame(pixels, pixel_format, space, range, index=index, time=index / fps)
    except OSError as error:
        yield FrameError(f"Cannot read {path}: {error.strerror}.")
        return
    if data or not index:
        yield FrameError(
            f"{path} ends {len(data):,} bytes into a frame of {size:,}: it is truncated, or its "
            f"size is not {width}x{height}."
        )
