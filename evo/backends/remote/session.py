"""The Open Inference Protocol's requests for one model, and what each HTTP status means."""

import contextlib
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.client import HTTPResponse
from typing import Any, TypeVar

from evo._util.tensors import Tensors
from evo._util.wire_tensors import BINARY_EXTENSION
from evo.backends.remote import messages, replies
from evo.backends.remote.client import Requests, Server, ServerDown
from evo.errors import DeviceError
from evo.models.model import Model

CHECK_TIMEOUT_S = 5.0
MAX_BUSY_WAIT_S = 3.0
_FIRST_BUSY_DELAY_S = 0.05
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)

T = TypeVar("T")


class StatusError(DeviceError):
    """The server answered, with another status than 200."""

    status = 0

    @property
    def is_temporary(self) -> bool:
        """Whether the fault is the server's own, and not one of the request or the settings."""
        return self.status >= 500 or self.status in (*_BUSY, HTTPStatus.REQUEST_TIMEOUT)


class Session:
    """One caller's requests to a remote. Each method raises DeviceError if it fails."""

    def __init__(self, server: Server, busy_wait: float = 0.0) -> None:
        """`busy_wait` is the most seconds for which a busy server is asked again."""
        self._server, self._busy_wait = server, busy_wait
        self.requests = Requests(server)

    def model_metadata(self) -> dict[str, Any]:
        """Return the server's description of the model."""
        return self._request(self._server.model_path, replies.read_json)

    def offers_binary(self) -> bool:
        """Return whether the server lists the binary tensor extension."""
        root = self._server.model_path.rpartition("/v2/models/")[0]
        try:
            extensions = self._request(f"{root}/v2", replies.read_json).get("extensions")
        except StatusError as error:
            if error.is_temporary:
                raise
            return False  # a gateway may pass on only the model's own routes
        return isinstance(extensions, list) and BINARY_EXTENSION in extensions

    def infer(self, model: Model, feed: Tensors, binary: bool) -> Tensors:
        """Run a frame, and return outputs that fit the local model."""
        body, headers = messages.inference_request(feed, model.outputs, binary)

        def read(response: HTTPResponse) -> Tensors:
            return replies.read_outputs(response, model.outputs, self._server.quote)

        return self._request(f"{self._server.model_path}/infer", read, body, headers)

    def _request(
        self,
        path: str,
        read: Callable[[HTTPResponse], T],
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """Send a request and read its reply. While the server is busy, wait and send it again."""
        give_up_at, backoff = time.monotonic() + self._busy_wait, _FIRST_BUSY_DELAY_S
        while True:
            with self.requests.send(path, body, headers) as response:
                if response.status == HTTPStatus.OK:
                    try:
                        return read(response)
                    except replies.InvalidReply as invalid:
                        message = f"{self._server.url} sent an invalid reply: {invalid}"
                        raise DeviceError(message) from None
                error = self._status_error(response)
            delay = max(backoff, _retry_after(response))
            if error.status not in _BUSY or time.monotonic() + delay > give_up_at:
                raise error
            self.requests.stopped.wait(delay)
            backoff *= 2

    def _status_error(self, response: HTTPResponse) -> StatusError:
        message = f"{self._server.url} answered {response.status}"
        with contextlib.suppress(replies.InvalidReply):  # such as a gateway's HTML
            if text := replies.read_json(response).get("error"):
                message += f' "{self._server.quote(text)}"'
        error = StatusError(message + _advice(response.status))
        error.status = response.status
        return error


def is_down(error: DeviceError) -> bool:
    """Return whether an error may pass with no change to the settings."""
    return isinstance(error, ServerDown) or (isinstance(error, StatusError) and error.is_temporary)


def _retry_after(response: HTTPResponse) -> float:
    """Return the seconds that the server asks a client to wait, or 0."""
    seconds = response.getheader("Retry-After", "").strip()
    return float(seconds) if seconds.isdecimal() else 0.0


def _advice(status: int) -> str:
    if 300 <= status < 400:
        return ". Redirects are not followed, so give the model's final URL"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return ". Check the token, whose variable token_env names, or the URL's password"
    if status == HTTPStatus.NOT_FOUND:
        return ". Check the model's name in the URL"
    if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        return ". Raise the server's limit on a request's size, or use a smaller input"
    return ". It is busy or not ready" if status in _BUSY else ""
