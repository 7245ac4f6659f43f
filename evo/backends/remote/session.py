"""The Open Inference Protocol's requests for one model, and what each HTTP status means."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.client import HTTPResponse
from typing import Any, TypeVar

from evo._util.tensors import Tensors
from evo._util.wire_tensors import BINARY_EXTENSION
from evo.backends.remote import messages, replies
from evo.backends.remote.client import Requests, Server, ServerDown
from evo.backends.remote.dialect import Dialect
from evo.errors import DeviceError
from evo.models.model import Model

CHECK_TIMEOUT_S = 5.0
MAX_BUSY_WAIT_S = 3.0
JSON_SPELL_S = 60.0  # a refusal of binary tensors may have been a passing fault
_FIRST_BUSY_DELAY_S = 0.05
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_CANNOT_PARSE = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.NOT_IMPLEMENTED,
)
# Triton and OpenVINO Model Server give 404 for a model that is not loaded yet. Triton's words
# for that can be the same as for a wrong name.
_MAY_BE_LOADING = re.compile(
    r"Request for unknown model|requested version|\b(?:not loaded|loading|not ready)\b"
)

T = TypeVar("T")
log = logging.getLogger("evo")


class StatusError(DeviceError):
    """The server answered, with another status than 200."""

    status = 0
    may_be_loading = False

    @property
    def is_temporary(self) -> bool:
        """Whether the fault is the server's own, and not one of the request or the settings."""
        is_busy = self.status in (*_BUSY, HTTPStatus.REQUEST_TIMEOUT)
        return self.status >= 500 or is_busy or self.may_be_loading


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

    def infer(self, model: Model, feed: Tensors, dialect: Dialect) -> Tensors:
        """Run a frame, and return outputs that fit the local model.

        Most servers take binary tensors without saying so, and JSON is far slower. So JSON is
        only for a server that has refused them, and never taken any.
        """
        if not dialect.takes_binary and time.monotonic() < dialect.json_until:
            return self._infer(model, feed, dialect, binary=False)
        try:
            outputs = self._infer(model, feed, dialect, binary=True)
        except (ServerDown, StatusError) as error:
            is_refusal = isinstance(error, ServerDown) or error.status in _CANNOT_PARSE
            if dialect.takes_binary or not is_refusal or self.requests.stopped.is_set():
                raise
            return self._infer_after_refusal(model, feed, dialect, error)
        dialect.takes_binary = True
        return outputs

    def _infer_after_refusal(
        self, model: Model, feed: Tensors, dialect: Dialect, refusal: DeviceError
    ) -> Tensors:
        """Send as JSON a frame that was refused as binary tensors."""
        try:
            outputs = self._infer(model, feed, dialect, binary=False)
        except DeviceError as error:
            if str(error) != str(refusal):  # either may be the one that names the cause
                error.args = (f"{refusal}. With JSON in place of binary tensors, {error}",)
            raise
        if not dialect.json_until:
            log.warning("Frames go as JSON, which is slow. Given binary tensors, %s.", refusal)
        dialect.json_until = time.monotonic() + JSON_SPELL_S
        return outputs

    def _infer(self, model: Model, feed: Tensors, dialect: Dialect, binary: bool) -> Tensors:
        body, headers = messages.inference_request(feed, model.outputs, dialect, binary)

        def read(response: HTTPResponse) -> replies.Reply:
            return replies.read_outputs(response, model.outputs, self._server.quote)

        reply = self._request(f"{self._server.model_path}/infer", read, body, headers)
        dialect.further_outputs = reply.skipped
        return reply.outputs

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
                        message = f"{self._server.shown_url} sent an invalid reply: {invalid}"
                        raise DeviceError(message) from None
                error = self._status_error(response)
            delay = max(backoff, _retry_after(response))
            if error.status not in _BUSY or time.monotonic() + delay > give_up_at:
                raise error
            self.requests.stopped.wait(delay)
            backoff *= 2

    def _status_error(self, response: HTTPResponse) -> StatusError:
        status, text = response.status, ""
        with contextlib.suppress(replies.InvalidReply):  # such as a gateway's HTML
            text = self._server.quote(replies.read_json(response).get("error") or "")
        may_be_loading = status == HTTPStatus.NOT_FOUND and bool(_MAY_BE_LOADING.search(text))
        cause = f' "{text}"' if text else ""
        advice = _advice(status) + (", unless it is still loading" if may_be_loading else "")
        error = StatusError(f"{self._server.shown_url} answered {status}{cause}{advice}")
        error.status, error.may_be_loading = status, may_be_loading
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
