"""Posts events to a URL, signed as the Standard Webhooks specification says.

Redirects are not followed and proxies are not used, so events go to the named host alone.
"""

import base64
import contextlib
import hmac
import http.client
import socket
import ssl
import time
from urllib.parse import quote, urlsplit

from evo.cameras.event_json import event_json
from evo.cameras.event_settings import WebhookSettings, login_of
from evo.cameras.outlets.delivery import Failed, Refused, Unavailable
from evo.cameras.tracking.events import Event

TIMEOUT_S = 15.0
_LONGEST_RETRY_AFTER_S = 3600
_MAX_REPLY_BYTES = 65_536
# These are about the address, the secret or the moment, so skipping would lose every event.
_NOT_ABOUT_THE_EVENT = {401, 403, 404, 405, 407, 408, 421, 425, 429}


class Webhook:
    """An Outlet that makes one connection and one POST for each event."""

    problem = None

    def __init__(self, settings: WebhookSettings) -> None:
        self._settings, self._url = settings, urlsplit(settings.url)
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._socket: socket.socket | None = None
        self._is_closed = False

    def wants(self, event: Event) -> bool:
        return event.kind in self._settings.kinds

    def send(self, event: Event, message_id: str) -> None:
        body = event_json(event).encode()
        try:
            status, retry_after = self._post(body, self._headers(message_id, body))
        except OSError as error:
            raise Unavailable(f"{error.strerror or error}.") from None
        except http.client.HTTPException:  # whose text is the receiver's, and may be anything
            raise Unavailable("its answer is not HTTP.") from None
        if 400 <= status < 500 and status not in _NOT_ABOUT_THE_EVENT:
            raise Refused(f"it answered {status}.")
        if not 200 <= status < 300:
            advice = "; give the address that it redirects to" if 300 <= status < 400 else ""
            seconds = float(retry_after) if retry_after.isdecimal() else 0
            kind = Failed if status == 500 else Unavailable  # 502 to 504 say that it is down
            raise kind(f"it answered {status}{advice}.", min(seconds, _LONGEST_RETRY_AFTER_S))

    def show(self, cameras: object, is_complete: bool) -> None:
        """A webhook gets events alone."""

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError):
            if connected := self._socket:
                socket.socket.shutdown(connected, socket.SHUT_RDWR)  # beneath any TLS

    def _headers(self, message_id: str, body: bytes) -> dict[str, str]:
        timestamp = str(int(time.time()))
        headers = {
            "Content-Type": "application/json",
            "User-Agent": "Evo",
            "Connection": "close",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
        }
        if secret := self._settings.secret:
            digest = hmac.digest(secret, f"{message_id}.{timestamp}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        if login := login_of(self._url):
            headers["Authorization"] = (
                f"Basic {base64.b64encode(':'.join(login).encode()).decode()}"
            )
        return headers

    def _post(self, body: bytes, headers: dict[str, str]) -> tuple[int, str]:
        """Return the reply's status and its Retry-After."""
        url = self._url
        host, target = (
            url.netloc.rpartition("@")[2],
            url._replace(scheme="", netloc="", fragment=""),
        )
        connection = (
            http.client.HTTPSConnection(host, timeout=TIMEOUT_S, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(host, timeout=TIMEOUT_S)
        )
        with contextlib.closing(connection):
            connection.connect()
            self._socket = connection.sock
            if self._is_closed:  # after the line above, so that `close` or this check sees it
                raise ConnectionAbortedError
            path = quote(target.geturl(), safe="%/?:@!$&'()*+,;=[]")
            connection.request("POST", path if url.path else f"/{path}", body, headers)
            with connection.getresponse() as reply:
                with contextlib.suppress(OSError, http.client.HTTPException):
                    reply.read1(_MAX_REPLY_BYTES)  # or the receiver would see a reset
                return reply.status, reply.headers.get("Retry-After", "").strip()
