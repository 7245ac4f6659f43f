"""Turns every failure into a status and the protocol's error form, `{"error": "..."}`."""

import json
import logging
from collections.abc import Mapping

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from evo._util.text import redact_urls
from evo.errors import DeviceError, EngineClosedError, EvoError, FrameError

RETRY_SOON = {"Retry-After": "1"}
_MAX_MESSAGE_LENGTH = 2000
_logger = logging.getLogger("evo.serving")


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return a reply in the error form. Its JSON is ASCII, so any text can be quoted in it."""
    body = json.dumps({"error": message[:_MAX_MESSAGE_LENGTH]})
    return Response(body, status, headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    """Make all of an app's routes fail in the error form."""
    for kind in (HTTPException, RequestValidationError, EvoError, Exception):
        app.add_exception_handler(kind, _handle)


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = str(error.detail)
        if message in ("Not Found", "Method Not Allowed"):  # the router's own
            message = f"{message}: no route takes this {request.method}. /docs lists the routes."
        return error_response(error.status_code, message, error.headers)
    if isinstance(error, RequestValidationError):
        faults = (f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
        return error_response(400, "; ".join(faults))
    if not isinstance(error, EvoError):  # uvicorn logs these, with their tracebacks
        return error_response(500, f"{type(error).__name__} in the server; its log has the cause.")
    message = redact_urls(str(error))
    if isinstance(error, FrameError):
        return error_response(400, message)
    if isinstance(error, DeviceError | EngineClosedError):
        return error_response(503, message, RETRY_SOON)
    _logger.error("A request failed: %s", message)
    return error_response(500, message)
