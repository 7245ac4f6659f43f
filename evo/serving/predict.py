"""The route that runs an engine on an image."""

import json
from functools import partial

from fastapi import APIRouter, HTTPException, Request, Response

from evo._util.text import plain
from evo.engine.result import Result
from evo.errors import FrameError
from evo.output.records import Record
from evo.serving.api_docs import image_form, path_parameters
from evo.serving.http.bodies import HeldResponse
from evo.serving.http.forms import is_form, read_form
from evo.serving.inference import DirectRoute, Inference, run_frame
from evo.serving.replies import Row, replying
from evo.tasks.task import as_task

_UNNAMED = "upload"  # the row's source, for an image that came without a file name
_MAX_NAME_LENGTH = 255


def router(inference: Inference) -> APIRouter:
    """Return the route /v1/engines/NAME/predict."""
    routes = APIRouter(tags=["Images"], route_class=DirectRoute)
    extra = path_parameters("name") | image_form("file", or_bare=True)

    @routes.post("/v1/engines/{name:path}/predict", openapi_extra=extra, responses=replying(Row))
    async def predict(request: Request) -> Response:
        """Run an engine on an image, which is the body or a form's file.

        The reply is the row that 'evo run --json' gives.
        """
        if request.scope["query_string"]:
            raise HTTPException(
                400,
                "This route takes no query, such as ?top=3. An engine's settings come from the "
                "server's flags or config.",
            )
        async with inference.admit_image(request, request.path_params["name"]) as (engine, body):
            task = as_task(engine.processors.postprocess)
            source, image = _UNNAMED, body
            content_type = request.headers.get("content-type")
            if is_form(content_type):
                form = await inference.parse(partial(read_form, body, content_type))
                if form.file is None:
                    raise HTTPException(
                        400, "The form has no whole file; send one as curl -F file=@a.jpg does."
                    )
                source, image = form.file_name[:_MAX_NAME_LENGTH] or _UNNAMED, form.file
            elif body.isascii():
                raise HTTPException(
                    400,
                    f"The body is {'text' if body else 'empty'}. Send the image's bytes, as with "
                    "curl --data-binary @photo.jpg; the server opens no path or URL, and "
                    "reads no base64.",
                )

            def encode(result: Result) -> Response:
                row = Record(source, result).fields(task)
                line = f"{json.dumps(plain(row))}\n".encode()
                return HeldResponse(inference.buffers, line, "application/json", {})

            try:
                return await run_frame(request, engine, image, encode)
            except FrameError as error:
                # curl -d gives this media type, and takes the line breaks out of a file.
                if content_type != "application/x-www-form-urlencoded" or b"\n" in body:
                    raise
                hint = "With curl, use --data-binary, since -d drops some of a file's bytes."
                raise FrameError(f"{error} {hint}") from None

    return routes
