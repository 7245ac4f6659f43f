"""Puts the server's routes together behind its guard."""

from collections.abc import Iterable
from importlib import metadata

from fastapi import APIRouter, FastAPI
from starlette.types import ASGIApp

from evo.serving import api_docs, deepstack, predict
from evo.serving.http.errors import add_error_handlers
from evo.serving.http.limits import DEFAULT_LIMITS, Limits
from evo.serving.http.security import Guard
from evo.serving.inference import Inference
from evo.serving.provider import EngineProvider
from evo.serving.v2 import routes as v2

_DESCRIPTION = (
    'A request that fails gets a 4xx or 5xx status and {"error": "the cause"}. If the server has '
    "a token, all but the health routes and this page need the header "
    "'Authorization: Bearer TOKEN'."
)


def create_app(
    provider: EngineProvider,
    token: str | None = None,
    host: str = "127.0.0.1",
    limits: Limits = DEFAULT_LIMITS,
    routers: Iterable[APIRouter] = (),
) -> ASGIApp:
    """Return the app for a provider's engines. Run it with `connections.server_config`.

    `host` is the address that the server listens on. `routers` are added to the app's own.
    """
    app = FastAPI(
        title="Evo",
        description=_DESCRIPTION,
        version=metadata.version("evo-engine"),
        docs_url=None,  # FastAPI's own pages load their scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
    )
    add_error_handlers(app)
    app.state.inference = inference = Inference(provider, limits)
    app.include_router(predict.router(inference))
    app.include_router(v2.router(inference))
    app.include_router(deepstack.router(inference))
    app.include_router(api_docs.router(has_token=bool(token)))
    for router in routers:
        app.include_router(router)
    return Guard(app, token, host)
