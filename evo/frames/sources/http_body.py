"""The body of an HTTP response, as a file for FFmpeg to read.

FFmpeg's own client takes a chunked download that is cut short for a whole one.
"""

import http.client
import math
import os
import re
from time import perf_counter

from evo.frames.sources.certificates import UntrustedError
from evo.frames.sources.http_client import FetchError, HttpClient

_BLOCK_BYTES = 1 << 16
_MAX_SKIPPED_BYTES = 1 << 20  # to read past these is quicker than another request
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-\d+/(?:(\d{1,19})|\*)")


class HttpBody:
    """Reads one URL, and seeks in it if its server takes ranges.

    PyAV prints an exception that a callback raises. So a failure reads as the end of the file, and
    the reason is kept here.

    size: the stated length, if there is one.
    deadline: the time, by `perf_counter`, after which reading fails as if the server were silent.
    problem: why the body ended early.
    is_cut: whether that was because the connection ended.
    """

    def __init__(self, client: HttpClient, url: str) -> None:
        """Make the request. Raises FetchError or UntrustedError."""
        self._client, self._url = client, url
        self._position = self._received = 0  # the places in the file of the reader and the response
        self._unread = b""  # the bytes that end at `_received`
        self.size: int | None = None
        self.deadline = math.inf
        self.problem: str | None = None
        self.is_cut = False
        self._request()
        headers = self._response.headers
        self.content_type: str = headers.get_content_type()
        self._takes_ranges = "Content-Range" in headers or headers["Accept-Ranges"] == "bytes"

    def starts_with(self, prefix: bytes) -> bool:
        """Look at the first bytes, before any are read."""
        head = b""
        while len(head) < len(prefix) and (block := self.read(_BLOCK_BYTES)):
            head += block
        self._position, self._unread = 0, head
        return head.startswith(prefix)

    def read(self, count: int) -> bytes:
        """Return up to `count` bytes, as soon as any have come."""
        if self.problem or (self.size is not None and self._position >= self.size):
            return b""
        try:
            self._receive()
        except (FetchError, UntrustedError) as error:
            self.problem = str(error)
        except TimeoutError as error:
            self.problem = self._client.describe(error)
        except (OSError, ValueError, http.client.HTTPException):
            self.problem, self.is_cut = "the download was cut short", True
        if self.problem or self._position >= self._received:
            return b""
        start = len(self._unread) - (self._received - self._position)
        data = self._unread[start : start + count]
        self._position += len(data)
        return data

    def seekable(self) -> bool:
        return self._takes_ranges and self.size is not None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size or 0)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._response.close()

    def _receive(self) -> None:
        """Read on until the byte at the reader's place has come, or the body has ended."""
        if not -len(self._unread) <= self._position - self._received <= _MAX_SKIPPED_BYTES:
            self.close()
            self._request()
        while self._received <= self._position:
            if perf_counter() > self.deadline:
                raise TimeoutError
            self._unread = self._response.read1(_BLOCK_BYTES)
            self._received += len(self._unread)
            if self._unread:
                continue
            if self.size is None:
                return
            if self._response.length or not self._takes_ranges or self._received == self._start:
                raise ConnectionError
            self._request()  # a server may send less of a range than was asked for

    def _request(self) -> None:
        """Ask for the body from the reader's place on. A server may send all of it instead."""
        response = self._client.get(self._url, {"Range": f"bytes={self._position}-"})
        part = _CONTENT_RANGE.fullmatch(response.headers["Content-Range"] or "")
        self._response, self._unread = response, b""
        self._received = self._start = int(part[1]) if part else 0
        if self._start > self._position:
            self.close()
            raise FetchError("the server sent another part of the file than was asked for")
        size = part[2] if part else response.length
        self.size = None if size is None else int(size)
