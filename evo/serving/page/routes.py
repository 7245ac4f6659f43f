"""The routes of the page: its files, the state, history, live pictures and trial photos."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Request, Response

from evo.cameras.event_json import event_fields
from evo.cameras.store.query import MAX_SEQ, read_query
from evo.config.writing import config_text
from evo.errors import ConfigError
from evo.serving.monitoring.history import FILTERS, json_reply, read_number, read_parameters
from evo.serving.page.photo import try_photo
from evo.serving.page.pictures import LivePictures, pictures_reply
from evo.serving.page.state import describe_service
from evo.serving.service import Service

_EVENTS_AT_ONCE = 30
# Not from `mimetypes`, which on Windows may call a script plain text. No browser would run that.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def router(service: Service) -> APIRouter:
    """Return the page's routes, which OpenAPI does not list."""
    routes = APIRouter(include_in_schema=False)
    files = _read_static_files()
    live_pictures = LivePictures()

    @routes.head("/")  # as uptime monitors ask
    @routes.get("/")
    async def index() -> Response:
        return await static_file("index.html")

    @routes.get("/page/static/{name}")
    async def static_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=_MEDIA_TYPES[PurePath(name).suffix])

    @routes.get("/page/state")
    def state(timezone: str = "") -> Response:
        """FastAPI runs this on a thread, so that locks and the disk hold up no request."""
        try:
            zone = read_query(timezone=timezone).timezone
        except ConfigError:  # a browser that hides its zone gets the server's
            zone = None
        return json_reply(describe_service(service, zone))

    @routes.get("/page/history")
    def history(request: Request) -> Response:
        """Give the newest events, or those `before` a seq, and whether each has a snapshot."""
        query, others = read_parameters(request, [*FILTERS, "before"])
        store, before = service.events.store, others.get("before", str(MAX_SEQ))
        events = store.latest(query, read_number("before", before), _EVENTS_AT_ONCE + 1)
        with_snapshots = store.with_snapshots(events)
        rows = [event_fields(each) | {"snapshot": each.seq in with_snapshots} for each in events]
        return json_reply({"events": rows[:_EVENTS_AT_ONCE], "more": len(rows) > _EVENTS_AT_ONCE})

    @routes.get("/page/config")
    def config() -> Response:
        """Give a config for a model that is served without one, so that cameras can be added."""
        [(name, engine), *_] = service.engines.items()
        return json_reply(config_text(engine.spec, service.runtime, None, name))

    @routes.get("/page/pictures")
    async def pictures(request: Request) -> Response:
        """Give the picture of each `camera`, unless it is a `version` that the page has."""
        names, cameras = set(request.query_params.getlist("camera")), service.cameras
        shown = set(request.query_params.getlist("version"))
        latest = await live_pictures.latest([cameras[name] for name in names if name in cameras])
        unseen = [picture for picture in latest if picture.fields["version"] not in shown]
        return pictures_reply(request.app.state.inference.buffers, unseen)

    @routes.post("/page/photo")
    async def photo(request: Request, engine: str) -> Response:
        return await try_photo(request.app.state.inference, request, engine)

    return routes


def _read_static_files() -> dict[str, bytes]:
    """Return the page's files by name, so that nothing in a request is ever used as a path."""
    folder = resources.files("evo.serving.page") / "static"
    return {
        file.name: file.read_bytes()
        for file in folder.iterdir()
        if PurePath(file.name).suffix in _MEDIA_TYPES
    }
