"""Runs a service on a socket until a signal ends it."""

import asyncio
import contextlib
import errno
import logging
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from evo._util.requirements import extra_advice
from evo._util.text import listing
from evo.errors import ConfigError

try:
    import fastapi  # noqa: F401
    import prometheus_client  # noqa: F401
    import python_multipart  # noqa: F401
    import uvicorn

    if sys.platform != "win32":
        # asyncio's own loop accepts a whole backlog at once, which can use up the descriptors.
        import uvloop  # noqa: F401
except ImportError as error:
    raise ConfigError(f"The server needs {error.name}: {extra_advice('serve')}.") from None

from starlette.types import ASGIApp

from evo.serving.app import create_app
from evo.serving.http.connections import server_config
from evo.serving.http.security import is_loopback
from evo.serving.monitoring import history
from evo.serving.monitoring import routes as monitoring
from evo.serving.page import routes as page
from evo.serving.service import Service

_DRAIN_TIMEOUT_S = 60  # for clients that are still sending or receiving

log = logging.getLogger("evo")


def service_app(service: Service, token: str | None = None, host: str = "127.0.0.1") -> ASGIApp:
    """Return the app with all of a service's routes."""
    routers = [history.router(service.events), monitoring.router(service), page.router(service)]
    app = create_app(service, token, host, routers=routers)
    return monitoring.count_refusals(app, service.metrics)


def serve(
    open_service: Callable[[], Service], host: str, port: int, token: str | None, no_auth: bool
) -> None:
    """Serve until SIGTERM or Ctrl-C, and reload on SIGHUP. Call it on the main thread."""
    _check_access(host, token, no_auth)
    reloads = queue.SimpleQueue[bool]()  # whose `put` is safe in a signal handler
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: reloads.put(True))
    # The port comes first, so that a busy one is reported before any model is loaded.
    with _listen(host, port) as listener, open_service() as service:
        app = service_app(service, token, host)
        server = _Server(server_config(app, timeout_graceful_shutdown=_DRAIN_TIMEOUT_S), service)
        server.handle_signals()
        with _reloading(service, reloads):
            shown_host = f"[{host}]" if ":" in host else host
            names = listing(map(repr, service.engines), "and")
            log.info("Serving %s at http://%s:%d", names, shown_host, listener.getsockname()[1])
            server.run([listener])
    log.info("Stopped.")


class _Server(uvicorn.Server):
    """Drains the service as it shuts down, and takes a signal for a normal end."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    def handle_signals(self) -> None:
        """Begin to drain on the first SIGINT or SIGTERM. A second one ends the process at once."""
        numbers = [
            number
            for number in (signal.SIGINT, signal.SIGTERM)
            if signal.getsignal(number) != signal.SIG_IGN  # as in a shell's background job
        ]

        def begin_to_drain(_: int, __: FrameType | None) -> None:
            self._service.ready, self.should_exit = False, True
            for number in numbers:
                signal.signal(number, signal.SIG_DFL)

        for number in numbers:
            signal.signal(number, begin_to_drain)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's own handlers would raise the signal again once it has drained

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Draining. A second signal stops at once.")
        await asyncio.gather(asyncio.to_thread(self._service.drain), super().shutdown(sockets))


@contextlib.contextmanager
def _reloading(service: Service, requests: queue.SimpleQueue[bool]) -> Iterator[None]:
    """Reload on another thread for each True in `requests`. Those that pile up count as one."""

    def reload_when_asked() -> None:
        while requests.get():
            piled_up = [requests.get() for _ in range(requests.qsize())]
            if not all(piled_up):
                return
            service.reload()

    thread = threading.Thread(target=reload_when_asked, name="evo-reload", daemon=True)
    thread.start()
    try:
        yield
    finally:
        requests.put(False)
        thread.join()


def _check_access(host: str, token: str | None, no_auth: bool) -> None:
    if token and no_auth:
        raise ConfigError("EVO_API_TOKEN is set, and --no-auth is given; take one of them away.")
    if token and not (token.isascii() and token.isprintable()):
        raise ConfigError("EVO_API_TOKEN must be printable ASCII, or clients cannot send it.")
    if not (token or no_auth or is_loopback(host)):
        raise ConfigError(
            f"--host {host!r} lets other machines use the engines and watch the cameras. Set "
            "EVO_API_TOKEN to a secret that they must send, or give --no-auth to let anyone in."
        )


def _listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise ConfigError with the flag to change."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError is for a name that IDNA cannot encode
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            advice = "it is in use. Stop the program that has it, or choose another --port"
        elif code == errno.EACCES:
            advice = "this user may not use it. Choose another --port, such as 8000"
        else:
            advice = f"{error}. --host takes an address of this machine, with no port or scheme"
        raise ConfigError(f"Cannot listen on port {port} of {host}: {advice}.") from None
    # Connections inherit this. asyncio sets it only on the sockets that it has made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
