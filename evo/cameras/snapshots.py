"""JPEGs of a camera's frames, at a size for looking at."""

import cv2
import numpy as np

from evo._util.tensors import Array
from evo.cameras.tracking.events import Event
from evo.frames.frame import Frame
from evo.tasks.drawing import Canvas

_MAX_SIDE = 1280
_JPEG_QUALITY = 82


def take_snapshot(event: Event, frame: Frame | None) -> bytes | None:
    """Return the frame in which an event's object was last seen, with its box drawn."""
    if frame is None:
        return None
    pixels = _shrink(np.ascontiguousarray(frame.to_array("bgr")))
    if event.box:
        canvas = Canvas(pixels)
        box = [edge * canvas.width / frame.width for edge in event.box]
        canvas.draw_box(box, f"#{event.id} {event.label}", event.id)
        canvas.finish()
    return encode_jpeg(pixels)


def encode_jpeg(pixels: Array) -> bytes:
    """Return a BGR picture as a JPEG, shrunk if it is larger than a page can show."""
    options = [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY]
    return cv2.imencode(".jpg", _shrink(pixels), options)[1].tobytes()


def _shrink(pixels: Array) -> Array:
    height, width = pixels.shape[:2]
    scale = _MAX_SIDE / max(width, height)
    if scale >= 1:
        return pixels
    size = [max(1, round(side * scale)) for side in (width, height)]
    # Down to half size, the far quicker linear filter misses no pixel.
    method = cv2.INTER_LINEAR if scale >= 0.5 else cv2.INTER_AREA
    return cv2.resize(pixels, size, interpolation=method)
