"""The stored events as server-sent events, from where a listener left off."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator
from typing import NamedTuple

from starlette.exceptions import HTTPException

from evo.cameras.event_json import event_fields
from evo.cameras.store.feed import Feed

_KEEP_ALIVE_S = 15.0  # proxies drop a stream that is silent for long


class Position(NamedTuple):
    """The last event that a listener has: its store's identity, and its `seq`."""

    identity: str
    seq: int


def find_position(feed: Feed, last_event_id: str) -> Position:
    """Return the position that an id names. It may be a bare `seq`, or empty for the present."""
    if not last_event_id:
        return Position(feed.identity, feed.last_seq)
    if parts := re.fullmatch(r"(?:([0-9a-f]{8})-)?([0-9]{1,18})", last_event_id):
        position = Position(parts[1] or feed.identity, int(parts[2]))
        if position.identity != feed.identity or position.seq <= feed.last_seq:
            return position
    raise HTTPException(
        400, "Last-Event-ID is not an id that this server gave. Send one, or leave it out."
    )


async def stream_events(feed: Feed, position: Position) -> AsyncIterator[str]:
    """Yield the text of the events after a position, until the feed is closed."""
    loop, has_news = asyncio.get_running_loop(), asyncio.Event()
    identity, seq = position

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(has_news.set)

    def message(data: object, kind: str | None = None) -> str:
        # JSON escapes line breaks, so no name can end a field or start another.
        header = f"event: {kind}\n" if kind else ""
        return f"{header}id: {identity}-{seq}\ndata: {json.dumps(data)}\n\n"

    def skip_to(later: int) -> str:
        """Pass over the events that the user has deleted, and say how many there were."""
        nonlocal seq
        count, seq = later - seq, later
        return message({"count": count}, "missed") if count else ""

    with feed.listening(wake):
        if identity == feed.identity:
            # With an id from the start, one that reconnects before its first event loses none.
            yield message({}, "ready")
        while True:
            has_news.clear()
            is_closed, text = feed.is_closed, ""
            if identity != feed.identity:
                identity, seq = feed.identity, feed.first_seq
                text += message({"count": None}, "missed")
            events, end = feed.from_memory(seq) or await asyncio.to_thread(feed.read, seq)
            for event in events:
                text += skip_to((event.seq or 0) - 1)
                seq += 1
                text += message(event_fields(event))
            if text := text + skip_to(end):
                yield text
            elif is_closed:
                return
            else:
                try:
                    await asyncio.wait_for(has_news.wait(), _KEEP_ALIVE_S)
                except TimeoutError:
                    yield ": keep-alive\n\n"
