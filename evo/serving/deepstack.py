"""Object detection in DeepStack's form, which Frigate, Blue Iris and Agent DVR speak."""

import contextlib
import dataclasses
import json
import math
from collections.abc import AsyncIterator
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, HTTPException, Request, Response

from evo._util.text import listing
from evo.engine.result import Result
from evo.serving import replies
from evo.serving.api_docs import image_form, path_parameters
from evo.serving.http.bodies import Buffers
from evo.serving.http.forms import Form, is_form, read_form
from evo.serving.http.security import check_api_key, needs_api_key
from evo.serving.inference import DirectRoute, Inference, is_detector, run_frame

_DEFAULT_CONFIDENCE = 0.4
_MAX_PREDICTIONS = 20  # Frigate has room for no more


def router(inference: Inference) -> APIRouter:
    """Return the routes under /v1/vision/."""
    routes = APIRouter(tags=["DeepStack"], route_class=DirectRoute)
    # A body must be read to find its api_key, and strangers must not fill the others' buffers.
    quarter = inference.limits.buffered_bytes // 4
    strangers = Buffers(dataclasses.replace(inference.limits, buffered_bytes=quarter))
    body = image_form("image", "min_confidence", "api_key")
    predictions = replies.replying(replies.Predictions)

    @contextlib.asynccontextmanager
    async def form_of(request: Request) -> AsyncIterator[Form]:
        buffers = strangers if needs_api_key(request) else inference.buffers
        async with buffers.body_of(request) as data:
            content_type = request.headers.get("content-type")
            form = await inference.parse(partial(_read_any_form, data, content_type))
            check_api_key(request, form.fields.get("api_key"))
            yield form

    async def detect(request: Request, name: str | None) -> Response:
        async with form_of(request) as form:
            if form.file is None:
                raise HTTPException(
                    400, "The request has no image; send a form as curl -F image=@a.jpg does."
                )
            least = _read_confidence(form.fields.get("min_confidence"))
            name = _only_detector(inference) if name is None else name
            with inference.noting_trouble(name), inference.place_in_queue(name) as engine:
                if not is_detector(engine):
                    raise HTTPException(400, f"{name!r} does not find boxes in images.")
                return await run_frame(request, engine, form.file, partial(_encode, least=least))

    @routes.post("/v1/vision/detection", openapi_extra=body, responses=predictions)
    async def detection(request: Request) -> Response:
        """The best 20 objects that the server's only detector finds in the form's image.

        The token may be the form's api_key. min_confidence is 0.4 by default.
        """
        return await detect(request, None)

    @routes.post("/v1/vision/custom/list", responses=replies.replying(replies.Detectors))
    async def custom_list(request: Request) -> Response:
        """The names of the detectors."""
        async with form_of(request):
            return _reply(models=_detectors(inference))

    @routes.post(
        "/v1/vision/custom/{name:path}",
        openapi_extra=path_parameters("name") | body,
        responses=predictions,
    )
    async def custom(request: Request) -> Response:
        """The same as /v1/vision/detection, from the detector of this name."""
        return await detect(request, request.path_params["name"])

    return routes


def _read_any_form(body: bytes, content_type: str | None) -> Form:
    """Read a form. Clients do not use multipart for one that has no file."""
    if is_form(content_type):
        return read_form(body, content_type)
    fields = parse_qsl(body[:4096].decode("latin-1"))
    return Form("", None, {name: value.encode() for name, value in fields})


def _read_confidence(field: bytes | None) -> float:
    # Clients on Windows write the number as their locale does.
    text = (field or b"")[:60].decode(errors="replace").strip()
    with contextlib.suppress(ValueError):
        least = float(text.replace(",", ".")) if text else _DEFAULT_CONFIDENCE
        if 0 <= least <= 1:
            return least
    raise HTTPException(400, f"min_confidence must be a number from 0 to 1, not {text!r}.")


def _detectors(inference: Inference) -> list[str]:
    return [name for name, engine in inference.provider.engines.items() if is_detector(engine)]


def _only_detector(inference: Inference) -> str:
    names = _detectors(inference)
    if not names:
        raise HTTPException(404, "The server has no engine that finds boxes in images.")
    if len(names) > 1:
        raise HTTPException(
            400,
            "The server has several detectors; post to /v1/vision/custom/NAME, where NAME is "
            f"{listing(map(repr, names))}.",
        )
    return names[0]


def _encode(result: Result, least: float) -> Response:
    try:
        found = [record for record in result.value if record.score >= least]
        best = sorted(found, key=lambda record: -record.score)[:_MAX_PREDICTIONS]
        return _reply(predictions=[_prediction(record) for record in best])
    except (AttributeError, TypeError):
        message = "The engine's task does not give records with a box, a score and a label."
        raise HTTPException(400, message) from None


def _prediction(record: Any) -> dict[str, Any]:
    x1, y1, x2, y2 = (max(edge, 0) for edge in record.box)
    return {
        "label": str(record.label),
        "confidence": float(record.score),
        "x_min": math.floor(x1),  # outwards, so that no box is left empty
        "y_min": math.floor(y1),
        "x_max": math.ceil(x2),
        "y_max": math.ceil(y2),
    }


def _reply(**fields: Any) -> Response:
    return Response(json.dumps({"success": True, **fields}), media_type="application/json")
