"""The fetching of HLS playlists, keys and segments.

FFmpeg would fetch them without checking a certificate, whatever its options say. So it is given
this module's files instead, through PyAV's `io_open`.
"""

import base64
import contextlib
import http.client
import io
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urljoin

import av

from evo.frames.sources.certificates import UntrustedError
from evo.frames.sources.http_client import FetchError, HttpClient

_TRIES = 3
_MAX_BYTES = 1 << 28  # of one playlist or segment
_REFERENCE = re.compile(r'^[^#\s][^\r\n]*|(?<=URI=")[^"\r\n]*', re.MULTILINE)


class PlaylistFetcher:
    """Fetches the files of one HLS connection.

    PyAV prints an exception that a callback raises. So a file that cannot be fetched is given as
    empty, which FFmpeg skips, and the reason is kept here.

    problem: why the latest file could not be fetched.
    refusal: why a server was not trusted, after which nothing more is fetched.
    """

    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._has_fetched = False
        self.problem: str | None = None
        self.refusal: str | None = None

    def open(self, url: str, flags: int, options: Mapping[str, str]) -> io.BytesIO:
        """Return the content at a URL, as FFmpeg's options describe it."""
        for _ in range(0 if self.refusal else _TRIES if self._has_fetched else 1):
            try:
                content = self._fetch(re.sub(r"^crypto[+:]", "", url), options)
                if url.startswith("crypto"):
                    content = _decrypt(content, options)
            except UntrustedError as error:
                self.refusal = str(error)
                break
            except FetchError as error:
                self.problem = str(error)
            else:
                self._has_fetched, self.problem = True, None
                return io.BytesIO(content)
        return io.BytesIO()

    def _fetch(self, url: str, options: Mapping[str, str]) -> bytes:
        start, end = int(options.get("offset", 0)), int(options.get("end_offset", 0))
        headers = {"Range": f"bytes={start}-{end - 1}"} if end else {}
        with self._client.get(url, headers) as response:
            content = self._read(response)
        if end and response.status != http.HTTPStatus.PARTIAL_CONTENT:
            return content[start:end]
        if not content.startswith(b"#EXTM3U"):
            return content
        # FFmpeg does not learn of a redirect, so it could not resolve relative addresses itself.
        text = content.decode(errors="replace")
        with contextlib.suppress(ValueError):
            return _REFERENCE.sub(lambda match: urljoin(response.url, match[0]), text).encode()
        raise FetchError("the playlist holds an address that is not valid")

    def _read(self, response: Any) -> bytes:
        content = bytearray()
        try:
            while len(content) <= _MAX_BYTES and (block := response.read(1 << 16)):
                content += block
        except (OSError, http.client.HTTPException) as error:
            raise FetchError(self._client.describe(error)) from None
        if len(content) > _MAX_BYTES:
            raise FetchError(f"a segment is over the limit of {_MAX_BYTES:,} bytes")
        if getattr(response, "length", None):
            raise FetchError("a download was cut short")
        return bytes(content)


def _decrypt(content: bytes, options: Mapping[str, str]) -> bytes:
    """Decrypt an AES-128 segment with FFmpeg's own `crypto` protocol."""
    url = f"crypto:data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
    settings = {"key": options["key"], "iv": options["iv"], "raw_packet_size": "65536"}
    with (
        contextlib.suppress(av.FFmpegError),
        av.open(url, "r", format="data", container_options=settings) as container,
    ):
        return b"".join(map(bytes, container.demux()))
    raise FetchError("a segment cannot be decrypted")
