"""The MQTT topics, and the retained messages that describe the cameras, to Home Assistant too."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from evo.cameras.store.schema import storable

_DISCOVERY_PREFIX = "homeassistant"
DISCOVERY_TOPICS = f"{_DISCOVERY_PREFIX}/+/+/config"


class CameraState(NamedTuple):
    """Whether a camera gives results, each zone's occupancy, and each zone's and line's kinds."""

    is_up: bool
    occupancy: Mapping[str, int]
    kinds: Mapping[str, list[str]]


def topic_of(root: str, *names: object) -> str:
    """Return the topic below `root` with a level for each name, percent-encoded where need be."""

    def level(name: object) -> str:
        return "".join(
            char if char.isprintable() and char not in "/+#%" else quote(char, safe="")
            for char in storable(name)
        )

    return "/".join([root, *map(level, names)])


def status_of(is_up: bool) -> str:
    return "online" if is_up else "offline"


def retained_messages(root: str, store: str, camera: str, state: CameraState) -> dict[str, str]:
    """Return all that the broker should keep about a camera, by topic. `store` is an identity."""
    status = topic_of(root, camera, "status")
    device = {"identifiers": [_identifier(root, camera)], "name": camera, "manufacturer": "Evo"}
    shared = {
        "device": device | {"serial_number": store},
        "availability": [{"topic": topic_of(root, "status")}, {"topic": status}],
        "availability_mode": "all",
    }
    messages = {}

    def announce(component: str, region: str, **fields: Any) -> None:
        entity = _identifier(root, camera, region)
        config = {"unique_id": f"{entity}_{component}", **fields, **shared}
        messages[f"{_DISCOVERY_PREFIX}/{component}/{entity}/config"] = json.dumps(config)

    for region, kinds in state.kinds.items():
        announce(
            "event",
            region,
            name=region,
            state_topic=topic_of(root, camera, region, "events"),
            event_types=kinds,
            value_template="{{ dict(value_json, event_type=value_json.kind) | to_json }}",
        )
    for zone, occupancy in state.occupancy.items():
        topic = topic_of(root, camera, zone, "occupancy")
        announce("sensor", zone, name=f"{zone} count", state_topic=topic, state_class="measurement")
        announce(
            "binary_sensor",
            zone,
            name=f"{zone} occupancy",
            state_topic=topic,
            device_class="occupancy",
            value_template="{{ 'ON' if value | int(0) > 0 else 'OFF' }}",
        )
        messages[topic] = str(occupancy)
    return messages | {status: status_of(state.is_up)}


def topics_left_by(store: str, topic: str, payload: bytes | bytearray) -> list[str]:
    """Return the retained topics that go with a discovery message, if it is from this store."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):  # another's
        config = json.loads(payload)
        if config["device"]["serial_number"] == store:
            state = [] if "event_types" in config else [config["state_topic"]]
            return [topic, config["availability"][1]["topic"], *state]
    return []


def _identifier(*names: str) -> str:
    """Return an id in the few characters that discovery allows. A hash keeps it unique."""
    readable = re.sub(r"[^a-z0-9]+", "_", "_".join(names).lower())[:60]
    return f"{readable}_{hashlib.sha256(json.dumps(names).encode()).hexdigest()[:8]}"
