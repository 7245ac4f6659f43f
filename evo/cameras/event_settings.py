"""A config's [events] table: where events are stored, and who is told of them."""

import base64
import hashlib
import importlib.util
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import platformdirs

from evo._util import checks
from evo._util.documents import error_context
from evo._util.requirements import extra_advice
from evo._util.tables import read_by, read_table
from evo._util.text import listing
from evo._util.variables import expand_variables
from evo.cameras.tracking.events import KINDS
from evo.errors import ConfigError

_KEYS = {"store": str, "snapshots": bool, "keep_days": float, "webhooks": Any, "mqtt": Any}


@dataclass(frozen=True)
class WebhookSettings:
    """`key` tells the store whose deliveries these are. It is a hash of the URL as it is written,
    but without a login, so that the events that wait for the right password are not left behind.
    """

    key: str
    url: str = field(repr=False)
    secret: bytes | None = field(default=None, repr=False)
    kinds: frozenset[str] = frozenset(KINDS)


@dataclass(frozen=True)
class MqttSettings:
    """`key` is as for a webhook. `topic` is the one that all the others are below."""

    key: str
    url: str = field(repr=False)
    topic: str = "evo"


@dataclass(frozen=True)
class EventSettings:
    """Where events go. `is_stated` is whether the config has an [events] table at all."""

    store: Path
    is_stated: bool = False
    snapshots: bool = False
    keep_days: float = 30.0
    webhooks: tuple[WebhookSettings, ...] = ()
    mqtt: MqttSettings | None = None

    @property
    def outlets(self) -> dict[str, WebhookSettings | MqttSettings]:
        """Each outlet's settings, by the name that logs and metrics give it."""
        webhooks = {f"webhook {number}": each for number, each in enumerate(self.webhooks, 1)}
        return {**webhooks, **({"mqtt": self.mqtt} if self.mqtt else {})}


def read_event_settings(table: object, config: Path) -> EventSettings:
    """Check a config's [events] table, which is None if it has none."""
    if table is None:
        return EventSettings(read_store_path(None, config))
    keys = read_table(table, _KEYS)
    keys["store"] = read_store_path(table, config)
    if "keep_days" in keys:
        keys["keep_days"] = checks.positive("keep_days", keys["keep_days"])
    if "webhooks" in keys:
        keys["webhooks"] = _read_webhooks(keys["webhooks"])
    if "mqtt" in keys:
        with error_context("mqtt"):
            keys["mqtt"] = _read_mqtt(keys["mqtt"])
    return EventSettings(is_stated=True, **keys)


def read_store_path(table: object, config: Path) -> Path:
    """Return the path of a config's store. That needs none of the outlets' secrets."""
    stated: str | None = None if table is None else read_table(table, _KEYS).get("store")
    # The config itself is not resolved: Kubernetes points its link elsewhere with each edit.
    folder = config.absolute().parent.resolve()
    if stated is None:
        state = os.environ.get("EVO_STATE_DIR") or platformdirs.user_state_dir("evo", False)
        name = f"{config.stem[:40]}-{_hash(str(folder / config.name))}.db"
        return Path(os.path.expanduser(state), name).absolute()  # noqa: PTH111
    path = folder / os.path.expanduser(stated)  # noqa: PTH111  (Path's raises on ~nobody)
    if "\0" in stated or os.path.isdir(path):  # noqa: PTH112  (Path's raises on some names)
        raise ConfigError(f'store must name a file, such as "site.db", not {stated!r:.60}')
    return path


def login_of(url: SplitResult) -> tuple[str, str] | None:
    """Return the user and the password in a URL, if it has a user."""
    return None if url.username is None else (unquote(url.username), unquote(url.password or ""))


def _read_webhooks(entries: object) -> tuple[WebhookSettings, ...]:
    webhooks: dict[str, WebhookSettings] = {}
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        with error_context(f"webhook {number}"):
            types = {"secret_env": read_by(_read_secret), "kinds": read_by(_read_kinds)}
            keys = _read_outlet(entry, ("https", "http"), types)
            if keys["key"] in webhooks:
                raise ConfigError("an earlier one has the same url; give that one all the kinds")
            webhooks[keys["key"]] = WebhookSettings(secret=keys.pop("secret_env", None), **keys)
    return tuple(webhooks.values())


def _read_mqtt(entry: object) -> MqttSettings:
    settings = MqttSettings(
        **_read_outlet(entry, ("mqtt", "mqtts"), {"topic": read_by(_read_topic)})
    )
    url = urlsplit(settings.url)
    if url.path.strip("/") or url.query:
        raise ConfigError("url: it must end with the host or the port; give a topic as `topic`")
    if not importlib.util.find_spec("paho"):
        raise ConfigError(f"this needs paho-mqtt: {extra_advice('mqtt')}")
    return settings


def _read_outlet(entry: object, schemes: Collection[str], types: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of an outlet's settings, from its table or its bare URL."""
    table = entry if isinstance(entry, dict) else {"url": entry}
    types = {"url": read_by(partial(_read_url, schemes=schemes)), **types}
    keys = read_table(table, types, required=["url"])
    without_login = re.sub(r"(?<=://)[^/?#]*@", "", str(table["url"]).strip(), count=1)
    return keys | {"key": _hash(without_login)}


def _read_url(value: object, schemes: Collection[str]) -> str:
    """Return a URL with its variables expanded. No message quotes it, since it may be secret."""
    text = expand_variables(value.strip()).strip() if isinstance(value, str) else ""
    try:
        url = urlsplit(text)
        if url.scheme not in schemes:
            raise ConfigError(f"it must start with {listing(f'{each}://' for each in schemes)}")
        text.encode()
        host = (url.hostname or "").encode("idna")
        if re.fullmatch(rb"[\w.:%-]+", host) and url.port != 0 and "@" not in url.fragment:
            return text
    except ValueError:
        pass
    raise ConfigError(
        "its host or port is not valid. If a password has / ? or #, put it in an environment "
        "variable, and write ${NAME} in its place"
    )


def _read_secret(variable: object) -> bytes:
    """Return the key in an environment variable, which is written as the specification says."""
    name = str(variable).strip()
    if name.startswith("whsec_") or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ConfigError("give the name of the environment variable that holds the secret")
    if name not in os.environ:
        raise ConfigError(f"the environment variable {name} is not set")
    encoded = os.environ[name].strip().removeprefix("whsec_").rstrip("=")
    if not re.fullmatch(r"[A-Za-z0-9+/]+", encoded) or len(encoded) % 4 == 1:
        raise ConfigError(
            f"{name} must hold whsec_ and then a key in base64. To make one: "
            "echo whsec_$(openssl rand -base64 32)"
        )
    return base64.b64decode(f"{encoded}==")


def _read_kinds(value: object) -> frozenset[str]:
    kinds = value if isinstance(value, list) else str(value).split(",")
    if not kinds:
        raise ConfigError("the list is empty; leave it out for all kinds")
    return frozenset(checks.choice("kind", str(kind).strip().lower(), KINDS) for kind in kinds)


def _read_topic(value: object) -> str:
    topic = str(value).strip().rstrip("/")
    is_valid = topic.isprintable() and re.fullmatch(r"[^$+#][^+#]{0,199}", topic)
    if not (is_valid and isinstance(value, str | int)):
        raise ConfigError(f'expected a name such as "evo/shop", with no + or #, not {value!r:.60}')
    return topic


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
