"""Reads request bodies and sends replies, within limits on size, total size and time.

The counts of bytes change only on the event loop's thread, so they need no lock.
"""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from evo.serving.http.errors import RETRY_SOON
from evo.serving.http.limits import Limits

_PIECE_BYTES = 2**20  # how much is decompressed, or handed to a socket, at a time
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class Buffers:
    """Counts the bytes that requests and replies hold, and refuses bodies that do not fit."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.held_bytes = 0

    @contextlib.contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Give a function that counts bytes as held until the block ends."""
        total = 0

        def hold(size: int) -> None:
            nonlocal total
            total += size
            self.held_bytes += size

        try:
            yield hold
        finally:
            self.held_bytes -= total

    @contextlib.asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        """Read and decompress a request's body, which counts as held until the block ends."""
        with self.holding() as hold:
            yield await self._read(request, hold)

    async def _read(self, request: Request, hold: Callable[[int], None]) -> bytes:
        stated_size = int(request.headers.get("content-length", 0))
        self._check_size(stated_size)
        self._check_room(stated_size)
        encoding = request.headers.get("content-encoding", "identity").strip().lower()
        pieces = self._receive(request)
        if encoding != "identity":
            pieces = _decompress(pieces, encoding)
        # Bytes count only as they come, so a client cannot take room by promising a body.
        body = bytearray()
        async for piece in pieces:
            self._check_size(len(body) + len(piece))
            self._check_room(len(piece))
            hold(len(piece))
            body += piece
        return bytes(body)

    async def _receive(self, request: Request) -> AsyncIterator[bytes]:
        limits, loop = self.limits, asyncio.get_running_loop()
        started, size, has_more = loop.time(), 0, True
        while has_more:
            earned = started + size / limits.min_bytes_per_second
            try:
                async with asyncio.timeout_at(min(earned, loop.time()) + limits.stall_seconds):
                    message = await request.receive()
            except TimeoutError:
                raise HTTPException(
                    408,
                    f"The body stalled after {size:,} bytes. Check Content-Length, and send at "
                    f"least {limits.min_bytes_per_second:,} bytes a second.",
                    {"Connection": "close"},
                ) from None
            if message["type"] == "http.disconnect":
                raise HTTPException(400, "The connection closed before the body's end.")
            piece, has_more = message.get("body", b""), message.get("more_body", False)
            size += len(piece)
            self._check_size(size)
            yield piece

    def _check_size(self, size: int) -> None:
        if size > self.limits.body_bytes:
            raise HTTPException(
                413,
                f"The body is larger than the limit of {self.limits.body_bytes:,} bytes, which "
                "holds after decompression too.",
            )

    def _check_room(self, size: int) -> None:
        if self.held_bytes + size > self.limits.buffered_bytes:
            message = "The server's buffers are full of other requests. Try again shortly."
            raise HTTPException(429, message, RETRY_SOON)


class HeldResponse(Response):
    """A reply that counts against the buffers for as long as its client takes to read it."""

    def __init__(
        self, buffers: Buffers, body: bytes, media_type: str, headers: Mapping[str, str]
    ) -> None:
        super().__init__(body, headers=headers, media_type=media_type)
        self._buffers = buffers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = len(self.body)
        with self._buffers.holding() as hold:
            hold(size)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for start in range(0, max(size, 1), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                piece = self.body[start:end]
                await send({"type": "http.response.body", "body": piece, "more_body": end < size})


async def _decompress(pieces: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """Decompress on a thread, a piece at a time, so that the reader can stop at its limit."""
    if encoding not in _WINDOW_BITS:
        raise HTTPException(415, f"Content-Encoding must be gzip or deflate, not {encoding!r:.40}.")
    stream: Any = zlib.decompressobj(_WINDOW_BITS[encoding])
    async for piece in pieces:
        while True:
            try:
                output = await asyncio.to_thread(stream.decompress, piece, _PIECE_BYTES)
            except zlib.error as error:
                raise HTTPException(400, f"The body is not valid {encoding}: {error}.") from None
            if stream.unused_data:
                raise HTTPException(400, f"The body goes on after the end of its {encoding} data.")
            yield output
            piece = stream.unconsumed_tail
            if not piece and len(output) < _PIECE_BYTES:
                break
    if not stream.eof:
        raise HTTPException(400, f"The body's {encoding} data is truncated.")
