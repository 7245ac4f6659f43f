"""Small real videos, encoded by PyAV."""

from fractions import Fraction

import av
import numpy as np

SPACES = {"bt601": 5, "bt709": 1}
RANGES = {"limited": 1, "full": 2}


def to_yuv(rgb, pixels, space="bt601", range="limited"):
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24").reformat(
        format=pixels, dst_colorspace=SPACES[space], dst_color_range=RANGES[range]
    )


def write(path, pictures, pixels="yuv420p", space="bt601", range="limited", times=None, **more):
    """Lossless H.264, at 25 frames a second unless `times` are given."""
    options = {"movflags": "faststart"} if str(path).endswith(".mp4") else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            "libx264", rate=25, options={"qp": "0", "preset": "ultrafast"}
        )
        context = stream.codec_context
        context.height, context.width = pictures[0].shape[:2]
        context.pix_fmt, context.time_base = pixels, Fraction(1, 1000)
        context.colorspace, context.color_range = SPACES[space], RANGES[range]
        if more:
            stream.set_display_rotation(**more)
        for index, rgb in enumerate(pictures):
            picture = to_yuv(rgb, pixels, space, range)
            picture.pts = round(1000 * (times[index] if times else index / 25))
            picture.time_base = context.time_base
            container.mux(stream.encode(picture))
        container.mux(stream.encode(None))
    return path


def flat(colour, width=64, height=48):
    return np.full((height, width, 3), colour, np.uint8)
