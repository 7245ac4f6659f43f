"""Turns every failure into a status and the protocol's error form, `{"error": "..."}`."""

import json
import logging
from collections.abc import Mapping

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from evo._util.text import redact_urls
from evo.cameras.store.reader import StoreError
from evo.errors import DeviceError, EngineClosedError, EvoError, FrameError

DEEPSTACK_PATHS = "/v1/vision/"  # the start of those whose form is DeepStack's
RETRY_SOON = {"Retry-After": "1"}
_MAX_MESSAGE_LENGTH = 2000
_logger = logging.getLogger("evo.serving")


def error_response(
    scope: Scope, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """Return a reply in the error form. Its JSON is ASCII, so any text can be quoted in it."""
    fields = {"success": False} if scope["path"].startswith(DEEPSTACK_PATHS) else {}
    body = json.dumps({**fields, "error": message[:_MAX_MESSAGE_LENGTH]})
    return Response(body, status, headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    """Make all of an app's routes fail in the error form."""
    for kind in (HTTPException, RequestValidationError, EvoError, Exception):
        app.add_exception_handler(kind, _handle)


def describe_failure(request: Request, error: Exception) -> HTTPException:
    """Return the status, the message and the headers that a client gets for an error."""
    if isinstance(error, HTTPException):
        if error.detail not in ("Not Found", "Method Not Allowed"):  # the router's own
            return error
        message = f"{error.detail}: no route takes this {request.method}. /docs lists the routes."
        return HTTPException(error.status_code, message, error.headers)
    if isinstance(error, RequestValidationError):
        faults = (f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
        return HTTPException(400, "; ".join(faults))
    if not isinstance(error, EvoError):  # uvicorn logs these, with their tracebacks
        return HTTPException(500, f"{type(error).__name__} in the server; its log has the cause.")
    message = redact_urls(str(error))
    if isinstance(error, FrameError):
        return HTTPException(400, message)
    if isinstance(error, DeviceError | EngineClosedError | StoreError):
        return HTTPException(503, message, RETRY_SOON)
    return HTTPException(500, message)


async def _handle(request: Request, error: Exception) -> Response:
    failure = describe_failure(request, error)
    if failure.status_code == 500 and isinstance(error, EvoError):
        _logger.error("A request failed: %s", failure.detail)
    return error_response(request.scope, failure.status_code, failure.detail, failure.headers)
