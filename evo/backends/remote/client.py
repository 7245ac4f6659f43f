"""HTTP requests to one server, over kept-alive connections, which another thread can stop.

Redirects are not followed and proxies are not used, so the token goes to the named host alone.
A call's lock guards only its socket, and is never held while waiting for the network.
"""

import contextlib
import functools
import http.client
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from evo._util.text import escape_unprintable, redacted_url
from evo.backends.remote.settings import Remote
from evo.errors import DeviceError

CONNECT_TIMEOUT_S = 5.0
_MAX_IDLE_S = 30.0  # a router may forget an idle connection without telling either end
_QUOTED_CHARACTERS = 200
_CLOSED_BY_PEER = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError)


class ServerDown(DeviceError):
    """The server cannot answer now, but may later with no change to the settings."""


class Server:
    """A remote's address, its credentials and its idle connections."""

    def __init__(self, remote: Remote) -> None:
        self.shown_url = redacted_url(remote.url)
        self._address = urlsplit(remote.url)
        self.model_path = self._address.path
        authorization = remote.authorization()
        self.headers = {"Authorization": authorization} if authorization else {}
        self._secrets = [authorization.partition(" ")[2]] if authorization else []
        if remote.credentials:
            user, _, password = remote.credentials.decode(errors="replace").partition(":")
            self._secrets.append(password or user)
        self._idle = deque[tuple[http.client.HTTPConnection, float]]()

    def quote(self, text: object) -> str:
        """Make the server's own text fit for a message: short, printable and without secrets."""
        shown = str(text)
        for secret in self._secrets:
            shown = shown.replace(secret, "***")
        ellipsis = "..." if len(shown) > _QUOTED_CHARACTERS else ""
        return escape_unprintable(shown[:_QUOTED_CHARACTERS].strip()) + ellipsis

    def connect(self) -> http.client.HTTPConnection:
        """Open a new connection. Once it is open, only `Requests.stop` ends a wait on it."""
        host = self._address.netloc
        connection: http.client.HTTPConnection
        if self._address.scheme == "https":
            connection = http.client.HTTPSConnection(host, context=self._tls_context)
        else:
            connection = http.client.HTTPConnection(host)
        connection.timeout = CONNECT_TIMEOUT_S
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        connection.sock.settimeout(None)
        return connection

    def take_idle(self) -> http.client.HTTPConnection | None:
        """Return the connection that was used last, unless none is recent."""
        with contextlib.suppress(IndexError):
            while True:
                connection, since = self._idle.pop()
                if time.monotonic() - since < _MAX_IDLE_S:
                    return connection
                connection.close()
        return None

    def keep(self, connection: http.client.HTTPConnection) -> None:
        """Keep a connection for a later request."""
        self._idle.append((connection, time.monotonic()))

    def close(self) -> None:
        """Close the idle connections."""
        while connection := self.take_idle():
            connection.close()

    @functools.cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()


class Requests:
    """The requests of one call, made one after another."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.stopped = threading.Event()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None

    def stop(self) -> None:
        """End the request that is under way, and refuse later ones."""
        with self._lock:
            self.stopped.set()
            if self._socket:
                with contextlib.suppress(OSError):
                    # SSLSocket's own method turns encryption off first, under the sending thread.
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    @contextlib.contextmanager
    def stopped_after(self, seconds: float) -> Iterator[None]:
        """Limit the time of requests that the scheduler does not watch."""
        timer = threading.Timer(seconds, self.stop)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    @contextlib.contextmanager
    def send(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """POST a body, or else GET, and yield the unread response. Raises DeviceError."""
        all_headers = {**self.server.headers, **(headers or {})}
        connection, response, is_reusable = self.server.take_idle(), None, False
        try:
            if connection:
                response = self._send_on_idle(connection, path, body, all_headers)
            if response is None:
                self._watch(None)
                connection = self.server.connect()
                response = self._send_on(connection, path, body, all_headers)
            yield response
            is_reusable = response.isclosed() and not response.will_close  # and read to its end
        except (OSError, http.client.HTTPException) as error:
            raise self._describe(error) from None
        finally:
            with self._lock:
                self._socket = None
            if response:
                response.close()
            if connection and is_reusable and not self.stopped.is_set():
                self.server.keep(connection)
            elif connection:
                connection.close()

    def _send_on_idle(
        self,
        connection: http.client.HTTPConnection,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str],
    ) -> http.client.HTTPResponse | None:
        """Use a kept connection. Return None if the server has closed it, which is no failure."""
        with contextlib.suppress(*_CLOSED_BY_PEER):
            response = self._send_on(connection, path, body, headers)
            if response.status != http.HTTPStatus.REQUEST_TIMEOUT:  # some say so as they close
                return response
            response.close()
        connection.close()
        return None

    def _send_on(
        self,
        connection: http.client.HTTPConnection,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str],
    ) -> http.client.HTTPResponse:
        self._watch(connection.sock)
        # A server may refuse a request and hang up before it has read the body. Its reply says why.
        with contextlib.suppress(*_CLOSED_BY_PEER):
            connection.request("GET" if body is None else "POST", path, body, headers)
        return connection.getresponse()

    def _watch(self, current: socket.socket | None) -> None:
        """Tell `stop` which socket to shut down. Raises TimeoutError if it has been called."""
        with self._lock:
            if self.stopped.is_set():
                raise TimeoutError
            self._socket = current

    def _describe(self, error: Exception) -> DeviceError:
        url = self.server.shown_url
        if self.stopped.is_set() or isinstance(error, TimeoutError):
            return ServerDown(f"{url} did not answer in time")
        if isinstance(error, ssl.SSLCertVerificationError):
            return DeviceError(
                f"{url} has a certificate that is not trusted: {self.server.quote(error)}. "
                "For a private authority, name its certificate in SSL_CERT_FILE"
            )
        cause = self.server.quote(getattr(error, "strerror", None) or error)
        return ServerDown(f"{url} is not answering: {cause or type(error).__name__}")
