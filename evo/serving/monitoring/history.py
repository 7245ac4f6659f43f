"""The routes that read the event store: history, snapshots and counts."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from evo._util import checks
from evo._util.text import unknown
from evo.cameras.event_hub import EventHub
from evo.cameras.event_json import event_fields
from evo.cameras.store.periods import PERIODS
from evo.cameras.store.query import MAX_SEQ, Query, read_query
from evo.cameras.tracking.events import KINDS
from evo.errors import ConfigError
from evo.serving.api_docs import path_parameters, query_parameters
from evo.serving.replies import Counts, History, replying

DEFAULT_LIMIT = 1000
MAX_LIMIT = 10_000
MAX_COUNTS = 100_000

FILTERS = {
    "camera": "Only this camera's",
    "name": "Only this zone's or line's",
    "kind": f"One of {', '.join(KINDS)}",
    "since": "From this date or time, such as 2026-05-04 or 2026-05-04T09:30Z",
    "until": "Up to this date or time, which is left out",
    "timezone": "Such as Europe/Paris; by default the server's",
}
_HISTORY = FILTERS | {
    "after": "Only events whose seq is above this",
    "limit": f"How many at most: {DEFAULT_LIMIT:,} by default, and up to {MAX_LIMIT:,}",
}
_COUNTS = {"by": "hour, which is the default, or day"} | FILTERS


class _Jpeg(Response):
    media_type = "image/jpeg"


def router(hub: EventHub) -> APIRouter:
    """Return the routes. FastAPI runs them on threads, so a slow disk holds up no other."""
    routes = APIRouter(tags=["Events"])

    @routes.get(
        "/v1/history", openapi_extra=query_parameters(_HISTORY), responses=replying(History)
    )
    def history(request: Request) -> Response:
        """The stored events, oldest first. If there are more, `next` is the `after` for those."""
        query, others = read_parameters(request, _HISTORY)
        after = read_number("after", others.get("after", "0"))
        limit = read_number("limit", others.get("limit", str(DEFAULT_LIMIT)), 1, MAX_LIMIT)
        events = hub.store.events(query, after, limit + 1)
        page = [event_fields(event) for event in events[:limit]]
        return json_reply({"events": page, "next": page[-1]["seq"] if events[limit:] else None})

    @routes.get(
        "/v1/history/{seq}/snapshot", openapi_extra=path_parameters("seq"), response_class=_Jpeg
    )
    def snapshot(request: Request) -> Response:
        """A JPEG of an event's object."""
        seq = read_number("seq", request.path_params["seq"])
        if jpeg := hub.store.snapshot(seq):
            return _Jpeg(jpeg)
        raise HTTPException(
            404,
            f"Event {seq} has no snapshot. They are taken if the config's [events] has "
            "snapshots = true, and kept for its keep_days.",
        )

    @routes.get("/v1/counts", openapi_extra=query_parameters(_COUNTS), responses=replying(Counts))
    def counts(request: Request) -> Response:
        """How many events of each kind each zone and line had, in each hour or day that had any."""
        query, others = read_parameters(request, _COUNTS)
        with _as_bad_request():
            by = checks.choice("period", others.get("by", "hour"), PERIODS)
        rows = hub.store.counts(query, by, MAX_COUNTS + 1)
        if len(rows) > MAX_COUNTS:
            raise HTTPException(
                400,
                f"That is more than the limit of {MAX_COUNTS:,} counts. Ask for them in parts, "
                f"first with until={rows[-1].start} and then with that as since.",
            )
        return json_reply({"counts": [row._asdict() for row in rows]})

    return routes


def read_parameters(request: Request, known: Collection[str]) -> tuple[Query, dict[str, str]]:
    """Return a URL's filters, and its other parameters. A misspelt one would filter nothing."""
    given: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if name not in known:
            raise HTTPException(400, f"The URL has an {unknown('parameter', name[:100], known)}")
        if name in given:
            raise HTTPException(400, f"The URL has {name} twice; ask for one at a time.")
        if value:
            given[name] = value
    with _as_bad_request():
        query = read_query(**{name: given.pop(name, None) for name in FILTERS})
    return query, given


def read_number(name: str, text: str, least: int = 0, most: int = MAX_SEQ) -> int:
    with _as_bad_request():
        value = int(text) if re.fullmatch(r"[0-9]{1,19}", text) else text[:60]
        return checks.whole_number(name, value, least, most)


def json_reply(data: Any) -> Response:
    """Return a reply in ASCII, which can hold any name."""
    return Response(json.dumps(data), media_type="application/json")


@contextlib.contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise HTTPException(400, str(error)) from None
