"""Places a shape in a camera's first picture, and checks that it lies there."""

import cv2
import numpy as np

from evo.cameras.tracking.shape import Point, Shape
from evo.errors import ConfigError, warn

_MAX_COORDINATE = 2**30  # inside OpenCV's integers


def place_in_picture(shape: Shape, source: str, width: int, height: int) -> None:
    """Raise ConfigError if a shape is outside the picture, and warn if a part of it is."""
    shape.place((width, height))
    if all(0 <= x <= width and 0 <= y <= height for x, y in shape.pixels):
        return
    subject = f"{shape.owner} of {source}"
    picture = f"the picture, which is {width}x{height} pixels"
    if not _touches_picture(shape.pixels, width, height):
        raise ConfigError(
            f"{subject} is outside {picture}; give its points in those pixels, or as fractions."
        )
    warn(f"{subject} is partly outside {picture}.")


def _touches_picture(pixels: tuple[Point, ...], width: int, height: int) -> bool:
    points = np.clip(pixels, -_MAX_COORDINATE, _MAX_COORDINATE).round().astype(np.int32)
    edges = zip(points.tolist(), np.roll(points, 1, axis=0).tolist(), strict=True)
    if any(cv2.clipLine((0, 0, width, height), start, end)[0] for start, end in edges):
        return True
    # No edge meets the picture, so a zone holds either all of it or none.
    return cv2.pointPolygonTest(points, (width / 2, height / 2), measureDist=False) > 0
