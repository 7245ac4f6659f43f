"""Runs an engine on a photo from the page, and draws the result on it."""

from fastapi import Request, Response

from evo._util.text import plain
from evo.engine.result import Result
from evo.serving.inference import Inference, run_frame
from evo.serving.page.captions import draw_for_page
from evo.serving.page.pictures import Picture, pictures_reply
from evo.serving.running_camera import engine_seconds
from evo.tasks.task import as_task

_MAX_SUMMARY_LENGTH = 2000


async def try_photo(inference: Inference, request: Request, name: str) -> Response:
    """Reply with the request's photo, drawn on, within the limits of any other request."""
    async with inference.admit_image(request, name) as (engine, photo):
        processors = engine.processors
        task = as_task(processors.postprocess)

        def encode(result: Result) -> Response:
            if processors.postprocess is None:
                value, summary = [], "The engine has no postprocess, so there is nothing to draw."
            else:
                value, summary = result.value, task.describe(plain(task.to_json(result.value)))
            jpeg, captions = draw_for_page(photo, value, task)
            fields = {
                "captions": captions,
                "summary": _shorten(summary),
                "device": result.device,
                "simulated": result.simulated,
                "seconds": engine_seconds(result),
            }
            return pictures_reply(inference.buffers, [Picture(jpeg, fields)])

        return await run_frame(request, engine, photo, encode)


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_SUMMARY_LENGTH else f"{text[:_MAX_SUMMARY_LENGTH]}…"
