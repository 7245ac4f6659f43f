"""An event as every file, route and outlet gives it."""

import json
from typing import Any

from evo._util.text import plain
from evo.cameras.tracking.events import Event


def event_fields(event: Event) -> dict[str, Any]:
    """Return an event's fields as JSON's values, with its times to the millisecond."""
    seconds = None if event.seconds is None else round(event.seconds, 3)
    fields: dict[str, Any] = plain(event._asdict())
    return fields | {"time": round(event.time, 3), "seconds": seconds}


def event_json(event: Event) -> str:
    """Return an event as one line of JSON, in ASCII."""
    return json.dumps(event_fields(event))
