"""The route that runs an engine on an image."""

import io
import json
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import File, parse_options_header

from evo._util.text import plain
from evo.engine.result import Result
from evo.errors import FrameError
from evo.output.records import Record
from evo.serving.api_docs import path_parameters
from evo.serving.http.bodies import HeldResponse
from evo.serving.inference import DirectRoute, Inference, run_frame
from evo.tasks.task import as_task

_UNNAMED = "upload"  # the row's source, for an image that came without a file name
_MAX_NAME_LENGTH = 255
_MAX_FORM_FIELDS = 100
_BINARY = {"type": "string", "format": "binary"}
_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "image/*": {"schema": _BINARY},
            "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY}}},
        },
    }
}


def router(inference: Inference) -> APIRouter:
    """Return the route /v1/engines/NAME/predict."""
    routes = APIRouter(tags=["Images"], route_class=DirectRoute)

    @routes.post("/v1/engines/{name:path}/predict", openapi_extra=path_parameters("name") | _BODY)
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
            media_type, options = parse_options_header(request.headers.get("content-type"))
            if media_type.lower() == b"multipart/form-data":
                read = partial(_read_form_file, body, options.get(b"boundary"))
                source, image = await inference.parse(read)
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
                if media_type != b"application/x-www-form-urlencoded" or b"\n" in body:
                    raise
                hint = "With curl, use --data-binary, since -d drops some of a file's bytes."
                raise FrameError(f"{error} {hint}") from None

    return routes


def _read_form_file(body: bytes, boundary: bytes | None) -> tuple[str, bytes]:
    """Return the name and the content of a form's one file. Nothing is written to disk."""
    files: list[File] = []
    fields: list[object] = []

    def add_file(file: Any) -> None:
        if files:
            raise HTTPException(400, "The form has several files; send one image a request.")
        files.append(file)

    def add_field(field: object) -> None:
        fields.append(field)
        if len(fields) > _MAX_FORM_FIELDS:
            raise HTTPException(400, f"The form has more than {_MAX_FORM_FIELDS} fields.")

    try:
        parser = FormParser(
            "multipart/form-data",
            add_field,
            add_file,
            boundary=boundary,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise HTTPException(400, f"The multipart form is invalid: {error}.") from None
    if not files:
        raise HTTPException(
            400, "The form has no whole file; send one as curl -F file=@a.jpg does."
        )
    content = files[0].file_object
    assert isinstance(content, io.BytesIO)
    name = (files[0].file_name or b"").decode(errors="replace")
    return name[:_MAX_NAME_LENGTH] or _UNNAMED, content.getvalue()
