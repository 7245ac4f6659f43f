"""An event as every file, route and outlet gives it."""

import json
from typing import Any

from evo._util.text import plain
from evo.cameras.tracking.events import Event
from evo.tasks.task import to_builtins


def event_fields(event: Event) -> dict[str, Any]:
    """Return an event's fields as JSON's values, with its times to the millisecond."""
    seconds = None if event.seconds is None else round(event.seconds, 3)
    fields: dict[str, Any] = plain(event._asdict())
    attributes = json.loads(attributes_json(event))
    return fields | {"time": round(event.time, 3), "seconds": seconds, "attributes": attributes}


def attributes_json(event: Event) -> str:
    """Return an event's attributes. A user's task may give any object, which becomes its text."""
    return json.dumps(plain(to_builtins(event.attributes)), default=str)


def event_json(event: Event) -> str:
    """Return an event as one line of JSON, in ASCII."""
    return json.dumps(event_fields(event))
