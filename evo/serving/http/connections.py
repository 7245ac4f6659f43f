"""Configures uvicorn, shares out the connections, and drops those that have stalled.

A connection that does nothing never keeps another out. Past the limit on connections, the one that
has been idle for longest is closed. There is one, because the limit on requests is lower.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Self, cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from evo.serving.http.errors import RETRY_SOON, error_response
from evo.serving.http.limits import DEFAULT_LIMITS, Limits

_CHECKS_PER_STALL = 4
_STALLED_UPLOAD_S = 1.0  # of silence, after which an upload gives way if the server is full
_EVENTS_PATH = "/v1/events"
_HEALTH_PATHS = ("/v2/health/live", "/v2/health/ready")


def server_config(app: ASGIApp, limits: Limits = DEFAULT_LIMITS, **settings: Any) -> uvicorn.Config:
    """Return the config with which to run `create_app`'s app. `settings` go to uvicorn."""
    fitted_limits = limits.within_descriptor_limit()

    class Connection(_LimitedConnection):
        limits = fitted_limits

    defaults: dict[str, Any] = {
        "http": Connection,
        "ws": "none",
        "timeout_keep_alive": limits.stall_seconds,
        "access_log": False,  # a client may put anything in a URL, even its token
        "log_config": None,
        "proxy_headers": False,
        "server_header": False,
    }
    return uvicorn.Config(app, **(defaults | settings))


class _WatchedConnection(H11Protocol):
    """Ends when a client takes too long over its headers, or stops reading a reply.

    uvicorn limits neither. Request bodies are timed where they are read.
    """

    limits: Limits

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unsent_bytes = 0
        self._stalled_checks = 0
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._stalled_checks = 0
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._stalled_checks = 0
        super().on_response_complete()

    def _schedule_check(self) -> None:
        delay = self.limits.stall_seconds / _CHECKS_PER_STALL
        self._timer = self.loop.call_later(delay, self._check)

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent:
            is_stalled = unsent >= self._unsent_bytes
        else:
            is_stalled = self.cycle is None or self.cycle.response_complete
        self._unsent_bytes = unsent
        self._stalled_checks = self._stalled_checks + 1 if is_stalled else 0
        if self._stalled_checks > _CHECKS_PER_STALL:
            self.transport.abort()
        else:
            self._schedule_check()


class _LimitedConnection(_WatchedConnection):
    """Keeps within the limits on connections, requests and event listeners.

    uvicorn's own limit is not used: past it, even health checks and the first clients are refused.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.heard_at = time.monotonic()
        self.is_listening = False
        self._peers = cast(set[Self], self.connections)
        self.app = self._admit
        if len(self._peers) > self.limits.connections:
            self._drop_quietest(lambda peer: peer.is_idle)

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        super().data_received(data)

    @property
    def is_idle(self) -> bool:
        """Whether it has neither a request under way nor any of a reply left to send."""
        has_request = self.cycle is not None and not self.cycle.response_complete
        return not has_request and not self.transport.get_write_buffer_size()

    @property
    def has_stalled_upload(self) -> bool:
        """Whether its request waits for a body that has stopped coming."""
        is_silent = time.monotonic() - self.heard_at >= _STALLED_UPLOAD_S
        return is_silent and not self.is_idle and self.cycle.more_body

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the app on a request, or refuse it if the server is full."""
        path, limits = scope["path"], self.limits
        if path == _EVENTS_PATH and self._count_listeners() >= limits.listeners:
            app: Any = _refusal(scope, f"{limits.listeners} event listeners")
        elif path not in _HEALTH_PATHS and not self._make_room_for_request():
            app = _refusal(scope, f"{limits.requests} requests under way")
        else:
            app, self.is_listening = self.config.loaded_app, path == _EVENTS_PATH
        try:
            await app(scope, receive, send)
        finally:
            self.is_listening = False

    def _count_listeners(self) -> int:
        return sum(peer.is_listening for peer in self._peers)

    def _make_room_for_request(self) -> bool:
        """Return whether this connection's request fits, if need be in a stalled upload's place."""
        most = self.limits.requests
        if len(self._peers) <= most or sum(not peer.is_idle for peer in self._peers) <= most:
            return True
        return self._drop_quietest(lambda peer: peer.has_stalled_upload)

    def _drop_quietest(self, may_go: Callable[[Self], bool]) -> bool:
        """Close the longest silent of the connections that may go. Return whether there was one."""
        peer = min(filter(may_go, self._peers), key=lambda peer: peer.heard_at, default=None)
        if peer is not None:
            self._peers.discard(peer)  # uvicorn would do so only on the loop's next turn
            peer.transport.abort()
        return peer is not None


def _refusal(scope: Scope, limit: str) -> ASGIApp:
    message = f"The server has its limit of {limit}. Try again shortly."
    return error_response(scope, 503, message, {**RETRY_SOON, "Connection": "close"})
