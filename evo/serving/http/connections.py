"""Configures uvicorn, refuses connections past the limit, and drops those that have stalled."""

import asyncio
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from evo.serving.http.errors import RETRY_SOON, error_response
from evo.serving.http.limits import DEFAULT_LIMITS, Limits

_CHECKS_PER_STALL = 4


def server_config(app: ASGIApp, limits: Limits = DEFAULT_LIMITS, **settings: Any) -> uvicorn.Config:
    """Return the config with which to run `create_app`'s app. `settings` go to uvicorn."""

    class Connection(_WatchedConnection):
        stall_seconds = limits.stall_seconds
        max_connections = limits.connections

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

    uvicorn limits neither. Request bodies are timed where they are read. uvicorn's own limit on
    connections is not used, since past it even the clients that came first are refused.
    """

    stall_seconds: float
    max_connections: int

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self.max_connections:
            message = f"The server has its limit of {self.max_connections} connections. Try again."
            self.app = error_response(503, message, {**RETRY_SOON, "Connection": "close"})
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
        self._timer = self.loop.call_later(self.stall_seconds / _CHECKS_PER_STALL, self._check)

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
