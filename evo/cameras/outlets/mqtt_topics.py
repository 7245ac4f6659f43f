"""The MQTT topics, and the retained messages that describe the cameras, to Home Assistant too."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from evo.cameras.store.schema import storable

_DISCOVERY_PREFIX = "homeassistant"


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


def retained_messages(root: str, camera: str, state: CameraState) -> dict[str, str]:
    """Return all that the broker should keep about a camera, by topic."""
    status = topic_of(root, camera, "status")
    device_id = _identifier(root, camera)
    shared = {
        "device": {"identifiers": [device_id], "name": camera, "manufacturer": "Evo"},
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


def _identifier(*names: str) -> str:
    """Return an id in the few characters that discovery allows. A hash keeps it unique."""
    readable = re.sub(r"[^a-z0-9]+", "_", "_".join(names).lower())[:60]
    return f"{readable}_{hashlib.sha256(json.dumps(names).encode()).hexdigest()[:8]}"
