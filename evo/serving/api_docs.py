"""The page at /docs, written from the OpenAPI schema. It has no script and fetches nothing else."""

import json
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
body { max-width: 50rem; margin: 2rem auto; padding: 0 1rem; }
section { border-top: 1px solid #8885; }
h3 { font: 600 1rem ui-monospace, monospace; overflow-wrap: anywhere; }
pre { background: #8882; border-radius: 6px; padding: 0.75rem; white-space: pre-wrap; }
"""


def router() -> APIRouter:
    """Return the routes of the page and its style sheet."""
    routes = APIRouter(include_in_schema=False)

    @routes.get("/docs")
    def page(request: Request) -> Response:
        return HTMLResponse("\n".join(_page_lines(request.app.openapi())))

    @routes.get("/docs/style.css")
    async def style() -> Response:
        return Response(_STYLE, media_type="text/css")

    return routes


def path_parameters(*names: str) -> dict[str, Any]:
    """Return the OpenAPI for path parameters that a route reads itself, to save time."""
    return {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ]
    }


def query_parameters(descriptions: Mapping[str, str]) -> dict[str, Any]:
    """Return the OpenAPI for query parameters that a route reads itself."""
    return {
        "parameters": [
            {"name": name, "in": "query", "description": text, "schema": {"type": "string"}}
            for name, text in descriptions.items()
        ]
    }


def image_form(file: str, *fields: str, or_bare: bool = False) -> dict[str, Any]:
    """Return the OpenAPI for a body that is a form with an image or, if `or_bare`, the image."""
    binary = {"type": "string", "format": "binary"}
    properties = {file: binary} | {name: {"type": "string"} for name in fields}
    bare = {"image/*": {"schema": binary}} if or_bare else {}
    form = {"multipart/form-data": {"schema": {"type": "object", "properties": properties}}}
    return {"requestBody": {"required": True, "content": bare | form}}


def _page_lines(schema: dict[str, Any]) -> Iterator[str]:
    title = escape(f"{schema['info']['title']} {schema['info']['version']}: HTTP routes")
    yield '<!doctype html><html lang="en"><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f'<title>{title}</title><link rel="stylesheet" href="docs/style.css"><h1>{title}</h1>'
    yield f"<p>{escape(schema['info']['description'])}</p>"
    yield '<p>For tools, there is <a href="openapi.json">openapi.json</a>.</p>'
    groups: dict[str, list[str]] = {}
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            tag = operation.get("tags", ["Other routes"])[0]
            groups.setdefault(tag, []).extend(_operation_lines(method, path, operation))
    for tag, lines in groups.items():
        yield f"<h2>{escape(tag)}</h2>"
        yield from lines


def _operation_lines(method: str, path: str, operation: dict[str, Any]) -> Iterator[str]:
    yield f"<section><h3>{escape(method.upper())} {escape(path)}</h3>"
    for paragraph in operation.get("description", operation["summary"]).split("\n\n"):
        yield f"<p>{escape(paragraph)}</p>"
    for media_type, content in operation.get("requestBody", {}).get("content", {}).items():
        yield f"<p>Body: <code>{escape(media_type)}</code></p>"
        if "example" in content:
            yield f"<pre>{escape(json.dumps(content['example']))}</pre>"
    yield "</section>"
