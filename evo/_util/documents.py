"""Reading the TOML, YAML and JSON files that people write: configs and device profiles."""

import contextlib
import json
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from evo._util import limits
from evo._util.text import unknown
from evo.errors import ConfigError, EvoError


def read_text(path: Path) -> str:
    """A small text file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.DOCUMENT_BYTES + 1)
        if len(data) > limits.DOCUMENT_BYTES:
            raise ConfigError(
                f"{path} is larger than the limit of {limits.DOCUMENT_BYTES:,} bytes."
            )
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read {path}: {reason}.") from None


def read_document(path: Path) -> object:
    """The file's content, parsed as its extension says."""
    readers: dict[str, Callable[[str], object]]
    readers = {".toml": tomllib.loads, ".json": _json, ".yaml": _yaml, ".yml": _yaml}
    if path.suffix.lower() not in readers:
        raise ConfigError(f"{path}: {unknown('file type', path.suffix, readers)}")
    text = read_text(path)
    try:
        document = readers[path.suffix.lower()](text)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from None
    _check_size(document, path)
    return document


@contextlib.contextmanager
def within(place: object) -> Iterator[None]:
    """Put `place`, a file or a key, in front of whatever goes wrong inside."""
    try:
        yield
    except EvoError as error:
        raise ConfigError(f"{place}: {error}") from error.__cause__ or error


def section(
    value: object, keys: Collection[str] | None = None, required: Iterable[str] = ()
) -> dict[str, Any]:
    """Check a table's keys. A null counts as a key left out."""
    if not isinstance(value, dict):
        raise ConfigError(f"expected a table of keys and values, not {value!r:.60}")
    for key in value:
        if keys is not None and key not in keys:
            raise ConfigError(unknown("key", key, keys))
    for key in required:
        if value.get(key) is None:
            raise ConfigError(f"the key {key!r} is missing")
    return {str(key): each for key, each in value.items() if each is not None}


def unquoted(value: object) -> Any:
    """Quoted numbers as numbers, in lists too. Anything else is left for its own check."""
    if isinstance(value, list):
        return [each if isinstance(each, list) else unquoted(each) for each in value]
    if isinstance(value, str):
        for kind in int, float:
            with contextlib.suppress(ValueError):
                return kind(value)
        return value.strip()
    return value


def _check_size(document: object, path: Path) -> None:
    """YAML's aliases can make a few lines stand for billions of values, or for a loop."""
    values = [(document, 0)]
    for value, depth in values:
        if isinstance(value, dict | list | tuple):
            inner = value.values() if isinstance(value, dict) else value
            values.extend((each, depth + 1) for each in inner)
        if len(values) > limits.DOCUMENT_VALUES:
            raise ConfigError(
                f"{path} expands to more than the limit of {limits.DOCUMENT_VALUES:,} values."
            )
        if depth > limits.DOCUMENT_DEPTH:
            raise _too_deep(path)


def _too_deep(path: Path) -> ConfigError:
    return ConfigError(f"{path} nests deeper than the limit of {limits.DOCUMENT_DEPTH} levels.")


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """JSON and YAML parsers let a repeated key silently replace the first."""
    table: dict[Any, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table


def _json(text: str) -> object:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _yaml(text: str) -> object:
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            _without_repeats((str(key.value), None) for key, _ in node.value)
            return node

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            super().flatten_mapping(node)
            if len(node.value) > limits.DOCUMENT_VALUES:
                raise ValueError(
                    f"its aliases expand to more than {limits.DOCUMENT_VALUES:,} values"
                )

    try:
        return yaml.load(text, Loader)
    except (yaml.YAMLError, AttributeError, KeyError, IndexError) as error:  # some tags raise these
        raise ValueError(str(error)) from None
