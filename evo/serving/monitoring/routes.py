"""The routes for watching a service: its events as they happen, and its metrics."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evo.output.events import round_times
from evo.serving.monitoring.event_log import EventLog
from evo.serving.monitoring.metrics import Metrics
from evo.serving.service import Service

_KEEP_ALIVE_S = 15.0  # proxies drop a stream that is silent for long


def router(service: Service) -> APIRouter:
    """Return the routes /v1/events and /metrics."""
    routes = APIRouter(tags=["Monitoring"])

    @routes.get("/v1/events", response_class=StreamingResponse)
    async def events(last_event_id: Annotated[str, Header()] = "") -> Response:
        """The cameras' events from now on, or after Last-Event-ID, as server-sent events."""
        position, has_restarted = _find_position(service.events, last_event_id)
        return StreamingResponse(
            stream_events(service.events, position, has_restarted),
            media_type="text/event-stream",
            headers={"X-Accel-Buffering": "no"},  # or nginx holds events back
        )

    @routes.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """The metrics of the engines, devices and cameras, in Prometheus' text format."""
        text = generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    return routes


def count_refusals(app: ASGIApp, metrics: Metrics) -> ASGIApp:
    """Wrap a whole app, its guard included, so that the metrics count what it refuses."""

    async def counting_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                metrics.count_reply(message["status"])
            await send(message)

        await app(scope, receive, count_and_send)

    return counting_app


async def stream_events(log: EventLog, position: int, has_restarted: bool) -> AsyncIterator[str]:
    """Yield the text of the events after `position`, until the log is closed."""
    loop, has_news = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(has_news.set)

    def message(data: object, kind: str | None = None) -> str:
        # JSON escapes line breaks, so no name can end a field or start another.
        header = f"event: {kind}\n" if kind else ""
        return f"{header}id: {log.run}-{position}\ndata: {json.dumps(data)}\n\n"

    with log.listening(wake):
        # With an id from the start, a listener that reconnects before its first event loses none.
        yield message({"count": None}, "missed") if has_restarted else message({}, "ready")
        while True:
            has_news.clear()
            unread, messages = log.read(position), []
            if unread.missed:
                position += unread.missed
                messages.append(message({"count": unread.missed}, "missed"))
            for event in unread.events:
                position += 1
                messages.append(message(round_times(event)._asdict()))
            if messages:
                yield "".join(messages)
            if unread.is_last:
                return
            if not messages:
                try:
                    await asyncio.wait_for(has_news.wait(), _KEEP_ALIVE_S)
                except TimeoutError:
                    yield ": keep-alive\n\n"


def _find_position(log: EventLog, last_event_id: str) -> tuple[int, bool]:
    """Return how many events a listener has behind it, and whether they were another run's."""
    if not last_event_id:
        return log.count, False
    parts = re.fullmatch(r"([0-9a-f]{8})-([0-9]{1,18})", last_event_id)
    if parts and parts[1] != log.run:
        return 0, True
    if not parts or int(parts[2]) > log.count:
        raise HTTPException(
            400, "Last-Event-ID is not an id that this server gave. Send one, or leave it out."
        )
    return int(parts[2]), False
