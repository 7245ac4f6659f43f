"""Draws and encodes the cameras' pictures, when a page asks for them."""

import asyncio
import json
import secrets
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from starlette.responses import Response

from evo.cameras.camera import Camera, CameraUpdate
from evo.serving.http.bodies import Buffers, HeldResponse
from evo.serving.monitoring.activity import cause_of
from evo.serving.page.captions import draw_for_page
from evo.serving.running_camera import RunningCamera
from evo.tasks.task import as_task

_MIN_INTERVAL_S = 0.08  # a little less than a page leaves between its requests
_MAX_CORE_SHARE = 0.25


class Picture(NamedTuple):
    """A JPEG, and what the page is told about it."""

    jpeg: bytes
    fields: dict[str, Any]


class _Encoded(NamedTuple):
    update: "weakref.ref[CameraUpdate]"  # weak, so that an unwatched camera keeps no old frame
    picture: Picture
    started_at: float
    cpu_seconds: float


class LivePictures:
    """Each camera's latest picture, encoded on demand and shared by all who watch.

    One thread does all the work and owns all the state, so there is no lock.
    """

    def __init__(self) -> None:
        self._encoder = ThreadPoolExecutor(1, "page-pictures")
        self._encoded = weakref.WeakKeyDictionary[RunningCamera, _Encoded]()

    async def latest(self, cameras: Sequence[RunningCamera]) -> list[Picture]:
        """Return the pictures of those cameras that have had a frame."""
        return await asyncio.wrap_future(self._encoder.submit(self._refresh, cameras))

    def _refresh(self, cameras: Sequence[RunningCamera]) -> list[Picture]:
        # Many or large pictures are renewed less often, to leave the CPU to the engines.
        cost = sum(self._encoded[c].cpu_seconds for c in cameras if c in self._encoded)
        due_if_before = time.monotonic() - max(_MIN_INTERVAL_S, cost / _MAX_CORE_SHARE)
        for camera in cameras:
            update, last = camera.latest_picture, self._encoded.get(camera)
            is_due = not last or (last.update() is not update and last.started_at < due_if_before)
            if update and is_due:
                self._encoded[camera] = _encode_update(camera.camera, update)
        return [self._encoded[camera].picture for camera in cameras if camera in self._encoded]


def pictures_reply(buffers: Buffers, pictures: Sequence[Picture]) -> Response:
    """Return a reply that holds a JSON list of the pictures' fields, and then their JPEGs."""
    entries = [{**picture.fields, "bytes": len(picture.jpeg)} for picture in pictures]
    index = json.dumps(entries).encode()
    body = b"".join([index, *(picture.jpeg for picture in pictures)])
    headers = {"Evo-Index-Length": str(len(index))}
    return HeldResponse(buffers, body, "application/octet-stream", headers)


def _encode_update(camera: Camera, update: CameraUpdate) -> _Encoded:
    started_at, cpu_before = time.monotonic(), time.thread_time()
    jpeg, captions = _draw_update(camera, update)
    # Random, so that no version comes again after a reload or a restart.
    fields = {"camera": camera.name, "version": secrets.token_hex(6), "captions": captions}
    cpu_seconds = time.thread_time() - cpu_before
    return _Encoded(weakref.ref(update), Picture(jpeg, fields), started_at, cpu_seconds)


def _draw_update(camera: Camera, update: CameraUpdate) -> tuple[bytes, list[dict[str, Any]]]:
    """Draw a frame's objects. The browser draws the zones and lines, which it may be editing."""
    assert update.frame
    value = update.result and (update.result.value if update.tracks is None else update.tracks)
    try:
        return draw_for_page(update.frame, value, camera.task)
    except Exception as error:  # a user's own task may raise anything, which must stop no other
        return draw_for_page(update.frame, f"Cannot draw: {cause_of(error)}", as_task(None))
