"""The page at /docs, written from the OpenAPI schema. It has no script and fetches nothing else."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

_CURL_FLAGS = {"text/event-stream": ["-N"], "image/jpeg": ["-o snapshot.jpg"]}
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
body { max-width: 50rem; margin: 2rem auto; padding: 0 1rem; }
section { border-top: 1px solid #8885; }
h3 { font: 600 1rem ui-monospace, monospace; overflow-wrap: anywhere; }
pre { background: #8882; border-radius: 6px; padding: 0.75rem; white-space: pre-wrap; }
pre { font-size: 0.8125rem; overflow-wrap: anywhere; }
dl { display: grid; gap: 0.25rem 1rem; grid-template-columns: auto 1fr; }
dt { font-family: ui-monospace, monospace; }
dd { margin: 0; }
"""


class _Client(NamedTuple):
    """What an example's command needs to know."""

    base_url: str
    has_token: bool


def router(has_token: bool) -> APIRouter:
    """Return the routes of the page and its style sheet."""
    routes = APIRouter(include_in_schema=False)

    @routes.get("/docs")
    def page(request: Request) -> Response:
        client = _Client(str(request.base_url).rstrip("/"), has_token)
        return HTMLResponse("\n".join(_page_lines(request.app.openapi(), client)))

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


def _page_lines(schema: dict[str, Any], client: _Client) -> Iterator[str]:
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
            section = _operation_lines(method, path, operation, client, schema["components"])
            groups.setdefault(tag, []).extend(section)
    for tag, lines in groups.items():
        yield f"<h2>{escape(tag)}</h2>"
        yield from lines


def _operation_lines(
    method: str, path: str, operation: dict[str, Any], client: _Client, components: dict[str, Any]
) -> Iterator[str]:
    yield f"<section><h3>{escape(method.upper())} {escape(path)}</h3>"
    for paragraph in operation.get("description", operation["summary"]).split("\n\n"):
        yield f"<p>{escape(paragraph)}</p>"
    if described := [each for each in operation.get("parameters", ()) if "description" in each]:
        yield "<dl>"
        for parameter in described:
            yield f"<dt>{escape(parameter['name'])}<dd>{escape(parameter['description'])}"
        yield "</dl>"
    [(media_type, reply)] = operation["responses"]["200"]["content"].items()
    yield f"<pre>{escape(_curl(method, path, operation, media_type, client))}</pre>"
    yield f"<p>Reply: <code>{escape(media_type)}</code></p>"
    if media_type == "application/json":
        yield f"<pre>{escape(_outline(reply['schema'], components['schemas']))}</pre>"
    yield "</section>"


def _curl(method: str, path: str, operation: dict[str, Any], reply: str, client: _Client) -> str:
    """Return a command that calls a route, with each of its path's parameters in capitals."""
    words = ["curl", *_CURL_FLAGS.get(reply, ())]
    if client.has_token and not path.startswith("/v2/health/"):
        words.append('-H "Authorization: Bearer $EVO_API_TOKEN"')
    bodies = operation.get("requestBody", {}).get("content", {})
    if "image/*" in bodies:
        words.append("--data-binary @photo.jpg")
    elif form := bodies.get("multipart/form-data"):
        words.append(f"-F {next(iter(form['schema']['properties']))}=@photo.jpg")
    elif body := bodies.get("application/json"):
        words.append(f"-d {shlex.quote(json.dumps(body['example']))}")
    elif method != "get":
        words.append(f"-X {method.upper()}")
    url = client.base_url + re.sub(r"\{(\w+)\}", lambda name: name[1].upper(), path)
    return " ".join([*words, shlex.quote(url)])


def _outline(schema: dict[str, Any], named: dict[str, Any], indent: str = "") -> str:
    """Return a JSON Schema as the JSON that it describes, with types in place of values."""
    if "$ref" in schema:
        return _outline(named[schema["$ref"].rpartition("/")[2]], named, indent)
    if "anyOf" in schema:
        return " or ".join(_outline(each, named, indent) for each in schema["anyOf"])
    if "items" in schema:
        return f"[{_outline(schema['items'], named, indent)}]"
    if "properties" not in schema:
        return str(schema.get("type", "any"))
    inner = f"{indent}  "
    fields = (
        f'{inner}"{name}": {_outline(field, named, inner)}'
        + ("" if name in schema["required"] else " (optional)")
        for name, field in schema["properties"].items()
    )
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}"
