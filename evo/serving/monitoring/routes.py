"""The routes for watching a service: its events as they happen, and its metrics."""

from typing import Annotated

from fastapi import APIRouter, Header
from prometheus_client import generate_latest
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evo.serving.monitoring.event_stream import find_position, stream_events
from evo.serving.monitoring.metrics import Metrics
from evo.serving.service import Service


class _EventStream(StreamingResponse):
    media_type = "text/event-stream"


def router(service: Service) -> APIRouter:
    """Return the routes /v1/events and /metrics."""
    routes = APIRouter()

    @routes.get("/v1/events", tags=["Events"], response_class=_EventStream)
    async def events(last_event_id: Annotated[str, Header()] = "") -> Response:
        """The cameras' events from now on, or after Last-Event-ID, as server-sent events.

        Each one's data is an event, as in /v1/history.
        """
        feed = service.events.feed
        return _EventStream(
            stream_events(feed, find_position(feed, last_event_id)),
            headers={"X-Accel-Buffering": "no"},  # or nginx holds events back
        )

    @routes.get("/metrics", tags=["Monitoring"], response_class=PlainTextResponse)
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
