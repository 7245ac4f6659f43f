"""Reads and checks `Runtime(remotes=...)`.

No message here quotes a URL or `token_env`: a mistyped one may hold a secret anywhere.
"""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit

from evo._util import checks, limits
from evo._util.documents import error_context
from evo._util.text import public_url, redacted
from evo.descriptors import DEVICE_FORMATS, FORMATS
from evo.errors import ConfigError

PRECISION = "the server's"
"""What a plan says of a remote's arithmetic, which the protocol does not tell."""

_EXAMPLE_URL = public_url("http://host:8000/v2/models/NAME")
_MODEL_PATH = re.compile(r"(.*/v2/models/[^/]+(?:/versions/[^/]+)?)(?:/infer)?/?")
_DEFAULT_STREAMS = 4


@dataclass(frozen=True)
class Remote:
    """Where a remote device is, and how to use it."""

    url: str = field(repr=False)  # of the model, without a user or a password
    streams: int
    formats: tuple[str, ...]
    token_env: str | None = field(repr=False)
    credentials: bytes | None = field(repr=False)  # the URL's user:password

    def authorization(self) -> str | None:
        """Return the Authorization header. Raises ConfigError if the token cannot be read."""
        if self.credentials:
            return f"Basic {base64.b64encode(self.credentials).decode()}"
        if self.token_env is None:
            return None
        token = os.environ.get(self.token_env, "").strip()
        if not token:
            raise ConfigError(
                "the environment variable that token_env names is not set, or is empty. "
                "Set it to the server's token."
            )
        if not (token.isascii() and token.isprintable()):
            raise ConfigError("the token in token_env's variable must be one line of ASCII.")
        return f"Bearer {token}"


def parse_remotes(remotes: object) -> dict[str, Remote]:
    """Check a mapping from device names to URLs or tables. Raises ConfigError."""
    if remotes is None:
        return {}
    if not isinstance(remotes, Mapping):
        raise ConfigError(f"remotes must map names to URLs, as in {{'EDGE': '{_EXAMPLE_URL}'}}")
    parsed = {}
    for name, value in remotes.items():
        with error_context(f"remotes: {redacted(str(name))!r:.60}"):
            _check_name(name)
            parsed[name] = value if isinstance(value, Remote) else _parse_remote(value)
    return parsed


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
        raise ConfigError("a device's name is capitals, digits and _, such as EDGE or EDGE_2")
    if name in DEVICE_FORMATS or name in FORMATS:
        raise ConfigError("that name is a built-in device or format; choose another, such as EDGE")


def _parse_remote(value: object) -> Remote:
    from evo._util.tables import read_table  # pydantic is slow to import

    if isinstance(value, str):
        value = {"url": value}
    if not isinstance(value, Mapping):
        raise ConfigError(f"expected a URL or a table with `url`, not {type(value).__name__}")
    types = {"url": Any, "streams": int, "formats": str | list[str], "token_env": Any}
    keys = read_table(dict(value), types, required=["url"])  # no error quotes a value of Any
    url, credentials = _parse_url(keys["url"])
    streams = keys.get("streams", _DEFAULT_STREAMS)
    token_env = _parse_token_env(keys["token_env"]) if "token_env" in keys else None
    if token_env and credentials:
        raise ConfigError("give token_env or a password in the URL, and not both")
    return Remote(
        url,
        checks.whole_number("streams", streams, least=1, most=limits.STREAMS),
        _parse_formats(keys.get("formats", FORMATS)),
        token_env,
        credentials,
    )


def _parse_url(text: object) -> tuple[str, bytes | None]:
    """Split a URL into the model's address and its user:password, if it has them."""
    invalid = ConfigError(
        f"the URL must be like {_EXAMPLE_URL}, with http or https, and may end in /versions/N. "
        "In a password, write / as %2F, ? as %3F and # as %23."
    )
    if not isinstance(text, str):
        raise invalid
    try:
        parts = urlsplit(text.strip())
        host = (parts.hostname or "").encode("idna").decode()
        port = "" if parts.port is None else f":{parts.port}"
    except ValueError:
        raise invalid from None
    path = _MODEL_PATH.fullmatch(parts.path)
    is_plain = not (parts.query or parts.fragment or "@" in parts.path)
    is_host = re.fullmatch(r"[\w.:%-]+", host)
    if parts.scheme not in ("http", "https") or not (is_host and path and is_plain):
        raise invalid
    credentials = None
    if parts.username or parts.password:
        credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    host = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{host}{port}{quote(path[1], safe='/%:')}", credentials


def _parse_token_env(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name.strip()):
        raise ConfigError(
            "token_env must be the name of an environment variable, such as EDGE_TOKEN, "
            "and not the token itself"
        )
    return name.strip()


def _parse_formats(value: str | Sequence[str]) -> tuple[str, ...]:
    if not value:
        raise ConfigError("formats must be a list such as ['FP16', 'I8'], and not empty")
    names = [value] if isinstance(value, str) else value
    return tuple(dict.fromkeys(checks.choice("format", name, FORMATS) for name in names))
