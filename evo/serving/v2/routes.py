"""The routes under /v2."""

from functools import partial
from importlib import metadata
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from evo._util.wire_tensors import BINARY_EXTENSION, JSON_LENGTH_HEADER
from evo.engine.hosted import HostedEngine
from evo.engine.result import Result
from evo.models.processors import Prepared
from evo.serving import replies
from evo.serving.api_docs import path_parameters
from evo.serving.http.bodies import HeldResponse
from evo.serving.inference import Inference, run_frame
from evo.serving.v2.messages import (
    VERSION,
    decode_request,
    describe_tensor,
    encode_reply,
)

_EXAMPLE = {
    "id": "1",
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1.5, 2]}],
}
_INFER_BODY = {"requestBody": {"content": {"application/json": {"example": _EXAMPLE}}}}
_NAME = path_parameters("name")
_VERSIONED = path_parameters("name", "version")
_OUTPUTS = replies.replying(replies.Outputs)
_READINESS = replies.replying(replies.Readiness)
_MODEL = replies.replying(replies.ModelMetadata)


def router(inference: Inference) -> APIRouter:
    """Return the routes of the Open Inference Protocol."""
    routes = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
    provider = inference.provider
    server_version = metadata.version("evo-engine")

    def find_model(request: Request) -> tuple[str, HostedEngine]:
        name, version = request.path_params["name"], request.path_params.get("version", VERSION)
        if name not in provider.engines and name.rpartition("/")[0] in provider.engines:
            raise HTTPException(404)  # a route that this server lacks, such as Triton's /config
        engine = inference.find_engine(name)
        if version != VERSION:
            raise HTTPException(404, f"{name!r} has only version {VERSION}, not {version!r:.40}.")
        return name, engine

    # A name may hold slashes, so longer paths must be added first. Decorators apply bottom up.
    @routes.post("/models/{name:path}/infer", openapi_extra=_NAME | _INFER_BODY, responses=_OUTPUTS)
    @routes.post(
        "/models/{name:path}/versions/{version}/infer",
        openapi_extra=_VERSIONED | _INFER_BODY,
        responses=_OUTPUTS,
    )
    async def infer(request: Request) -> Response:
        """Run a model on raw tensors, as JSON or binary, with no preprocessing and no task."""
        name, _ = find_model(request)
        async with inference.admit(request, name) as (engine, body):
            length = _json_length(request, len(body), inference.limits.json_bytes)
            decode = partial(decode_request, body, length, engine.inputs, engine.outputs)
            call = await inference.parse(decode)

            def encode(result: Result) -> Response:
                reply, json_length = encode_reply(name, call, result.outputs)
                # Many clients accept gzip unasked, and tensors seldom shrink enough to repay it.
                if json_length is None:
                    return HeldResponse(inference.buffers, reply, "application/json", {})
                headers = {JSON_LENGTH_HEADER: str(json_length)}
                return HeldResponse(inference.buffers, reply, "application/octet-stream", headers)

            tensors = Prepared(call.feed, is_callers_own=True, skips_postprocess=True)
            return await run_frame(request, engine, tensors, encode)

    @routes.head("/health/live", include_in_schema=False)
    @routes.get("/health/live", responses=replies.replying(replies.Liveness))
    async def server_live() -> Any:
        """200 while the process answers. It needs no token."""
        return {"live": True}

    @routes.head("/health/ready", include_in_schema=False)
    @routes.get("/health/ready", responses=_READINESS)
    async def server_ready() -> Response:
        """200 while every model is ready, and otherwise 400. It needs no token."""
        engines = provider.engines.values()
        return _readiness(provider.ready and all(engine.is_ready for engine in engines))

    @routes.get("/", include_in_schema=False)
    @routes.get("", responses=replies.replying(replies.ServerMetadata))
    async def server_metadata() -> dict[str, Any]:
        """The server's name, version and extensions."""
        return {"name": "evo", "version": server_version, "extensions": [BINARY_EXTENSION]}

    @routes.get("/models/{name:path}/ready", openapi_extra=_NAME, responses=_READINESS)
    @routes.get(
        "/models/{name:path}/versions/{version}/ready",
        openapi_extra=_VERSIONED,
        responses=_READINESS,
    )
    async def model_ready(request: Request) -> Response:
        """200, or 400 while all of the model's devices are failing, or once the server drains."""
        name, engine = find_model(request)
        return _readiness(provider.ready and engine.is_ready, name=name)

    @routes.get("/models/{name:path}", openapi_extra=_NAME, responses=_MODEL)
    @routes.get(
        "/models/{name:path}/versions/{version}", openapi_extra=_VERSIONED, responses=_MODEL
    )
    async def model_metadata(request: Request) -> dict[str, Any]:
        """The name, datatype and shape of each input and output. A dynamic dimension is -1."""
        name, engine = find_model(request)
        return {
            "name": name,
            "versions": [VERSION],
            "platform": "onnx_onnxv1",
            "inputs": [describe_tensor(spec) for spec in engine.inputs],
            "outputs": [describe_tensor(spec) for spec in engine.outputs],
        }

    return routes


def _readiness(is_ready: bool, **fields: str) -> Response:
    """Answer a health check. The protocol says "no" with a 4xx status."""
    return JSONResponse({**fields, "ready": is_ready}, 200 if is_ready else 400)


def _json_length(request: Request, body_length: int, limit: int) -> int:
    """Return how many of a body's bytes are JSON."""
    stated = request.headers.get(JSON_LENGTH_HEADER, str(body_length))
    if not (stated.isdecimal() and len(stated) < 20 and int(stated) <= body_length):
        raise HTTPException(
            400,
            f"{JSON_LENGTH_HEADER} must be the length of the JSON at the start of the body's "
            f"{body_length:,} bytes, not {stated!r:.40}.",
        )
    if int(stated) > limit:
        raise HTTPException(
            413, f"The JSON is larger than the limit of {limit:,} bytes; send binary tensors."
        )
    return int(stated)
