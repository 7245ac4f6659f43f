"""The routes of the page: its files, the server's state, live pictures and trial photos."""

import json
from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Request, Response

from evo.serving.page.photo import try_photo
from evo.serving.page.pictures import LivePictures, pictures_reply
from evo.serving.page.state import describe_service
from evo.serving.service import Service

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
    def state() -> Response:
        """FastAPI runs this on a thread, so that the statistics' locks hold up no request."""
        return Response(json.dumps(describe_service(service)), media_type="application/json")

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
