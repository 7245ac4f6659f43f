"""The conversion of HDR video, in HLG or PQ, to ordinary BT.709.

FFmpeg's `scale` filter does it well, but takes seconds to start and is slow on every pixel. So it
converts a chart of all colours once, and frames are then looked up in that chart.
"""

import functools
import threading
from typing import Any

import av
import cv2
import numpy as np

from evo._util.tensors import Array

_HDR_TRANSFERS = (16, 18)  # FFmpeg's numbers for PQ and HLG, as are those below
_MATRICES = {"bt601": 5, "bt709": 1, "bt2020": 9}
_RANGES = {"limited": 1, "full": 2}
_UNSPECIFIED, _BT2020 = 2, 9

# The chart has a column for every fourth luma of 10 bits, and a row for each pair of chroma levels.
# OpenCV looks up at most 32,767 rows, so the levels are closest near grey, where most colours are.
_LUMAS = np.arange(256) * 4 + 2
_STEPS = np.linspace(-1, 1, 181)
_CHROMAS = np.rint(512 + 150 * _STEPS + 361 * _STEPS**3).astype(np.uint16)
_LEVEL_OF_CHROMA = np.abs(np.arange(1024)[:, None] - _CHROMAS).argmin(axis=1).astype(np.int16)

_charting = threading.Lock()  # so that videos that open together make one chart


def is_hdr(picture: av.VideoFrame) -> bool:
    """Return whether a picture's tags say that it is HLG or PQ."""
    return picture.color_trc in _HDR_TRANSFERS


def to_sdr(picture: av.VideoFrame, space: str, range: str) -> av.VideoFrame:
    """Return an HDR picture as 8-bit 4:2:0 in BT.709, with limited range."""
    primaries = _BT2020 if picture.color_primaries == _UNSPECIFIED else picture.color_primaries
    with _charting:
        luma_chart, chroma_chart = _chart(picture.color_trc, primaries, space, range)
    if picture.format.name != "yuv420p10le":
        tags: Any = {"dst_colorspace": _MATRICES[space], "dst_color_range": _RANGES[range]}
        picture = picture.reformat(format="yuv420p10le", **(tags if picture.format.is_rgb else {}))
    y, u, v = (_pixels(plane, np.int16) for plane in picture.planes)
    rows = _LEVEL_OF_CHROMA.take(u, mode="clip") * len(_CHROMAS)
    rows += _LEVEL_OF_CHROMA.take(v, mode="clip")
    columns = y >> 2
    all_rows = cv2.resize(rows, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    mean_columns = cv2.resize(columns, rows.shape[::-1], interpolation=cv2.INTER_LINEAR)
    luma = _look_up(luma_chart, columns, all_rows[: picture.height, : picture.width])
    chroma = _look_up(chroma_chart, mean_columns, rows)
    converted = av.VideoFrame(picture.width, picture.height, "yuv420p")
    for plane, pixels in zip(converted.planes, (luma, *cv2.split(chroma)), strict=True):
        _pixels(plane, np.uint8)[:] = pixels
    return converted


def _look_up(chart: Array, columns: Array, rows: Array) -> Array:
    places = cv2.merge([columns, rows])
    no_fractions: Any = None
    return cv2.remap(chart, places, no_fractions, cv2.INTER_NEAREST, None, cv2.BORDER_REPLICATE)


@functools.lru_cache(maxsize=4)
def _chart(transfer: int, primaries: int, space: str, range: str) -> tuple[Array, Array]:
    """Return the ordinary luma, and the two chromas, of every HDR colour."""
    tags = f"colorspace={_MATRICES[space]}:range={_RANGES[range]}"
    size = f"video_size={len(_LUMAS)}x{len(_CHROMAS)}"
    target = "out_transfer=bt709:out_primaries=bt709:out_color_matrix=bt709:out_range=tv"
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add("buffer", f"{size}:pix_fmt=yuv444p10le:time_base=1:{tags}"),
        graph.add("scale", target),
        graph.add("format", "yuv444p"),
        graph.add("buffersink"),
    ).configure()
    pages = []
    for u in _CHROMAS:
        page = av.VideoFrame(len(_LUMAS), len(_CHROMAS), "yuv444p10le")
        page.color_trc, page.color_primaries = transfer, primaries
        page.colorspace, page.color_range = _MATRICES[space], _RANGES[range]
        for plane, values in zip(page.planes, (_LUMAS, u, _CHROMAS[:, None]), strict=True):
            _pixels(plane, np.int16)[:] = values
        graph.vpush(page)
        pages.append([_pixels(plane, np.uint8) for plane in graph.vpull().planes])
    luma, *chroma = (np.concatenate(planes) for planes in zip(*pages, strict=True))
    return luma, cv2.merge(chroma)


def _pixels(plane: Any, dtype: type[np.integer[Any]]) -> Array:
    """Return a view of a plane's samples, without the padding of its rows."""
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]
