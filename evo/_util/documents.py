"""Reading the TOML, YAML and JSON files that people write: configs and device profiles."""

import contextlib
import io
import json
import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from evo._util import limits
from evo._util.text import unknown
from evo.errors import ConfigError, EvoError


def read_text(path: Path) -> str:
    """Read a small text file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.DOCUMENT_BYTES + 1)
        if len(data) > limits.DOCUMENT_BYTES:
            raise ConfigError(
                f"{path} is larger than the limit of {limits.DOCUMENT_BYTES:,} bytes."
            )
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read {path}: {reason}.") from None


def read_document(path: Path) -> object:
    """Read a file, and parse it in the format that its extension names."""
    if path.suffix.lower() not in _PARSERS:
        raise ConfigError(f"{path}: {unknown('file type', path.suffix, _PARSERS)}")
    text = read_text(path)
    try:
        document = _PARSERS[path.suffix.lower()](text)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        problem = f"{path} is not valid {path.suffix[1:].upper()}: {error}"
        raise ConfigError(problem + _lookalike_advice(text)) from None
    _check_size(document, path)
    return document


@contextlib.contextmanager
def error_context(place: object) -> Iterator[None]:
    """Raise any EvoError from the block as a ConfigError that starts with a file or key."""
    try:
        yield
    except EvoError as error:
        raise ConfigError(f"{place}: {error}") from error.__cause__ or error


def _check_size(document: object, path: Path) -> None:
    """Raise ConfigError if a document has too many values or nests too deeply."""
    # YAML's aliases can make a few lines stand for billions of values, or for a loop.
    values = [(document, 0)]
    for value, depth in values:
        if isinstance(value, dict | list | tuple):
            children = value.values() if isinstance(value, dict) else value
            values.extend((child, depth + 1) for child in children)
        if len(values) > limits.DOCUMENT_VALUES:
            raise ConfigError(
                f"{path} expands to more than the limit of {limits.DOCUMENT_VALUES:,} values."
            )
        if depth > limits.DOCUMENT_DEPTH:
            raise _too_deep(path)


def _lookalike_advice(text: str) -> str:
    """Point out a space or a quotation mark that was pasted from a web page or a document."""
    found = re.search("[\xa0\u2000-\u200b\u2018\u2019\u201c\u201d\u202f\u3000]", text)
    if found is None:
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f". Line {line} has a {unicodedata.name(found[0]).lower()}; type a plain one."


def _too_deep(path: Path) -> ConfigError:
    return ConfigError(f"{path} nests deeper than the limit of {limits.DOCUMENT_DEPTH} levels.")


def _dict_without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a dict, and raise on a repeated key, which JSON and YAML parsers would accept."""
    table: dict[Any, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table


def _parse_json(text: str) -> object:
    return json.loads(text, object_pairs_hook=_dict_without_repeats)


def _parse_yaml(text: str) -> object:
    """Parse YAML safely, refusing repeated keys and merges that expand without limit."""
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            _dict_without_repeats((str(key.value), None) for key, _ in node.value)
            return node

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            super().flatten_mapping(node)
            if len(node.value) > limits.DOCUMENT_VALUES:
                raise ValueError(
                    f"its aliases expand to more than {limits.DOCUMENT_VALUES:,} values"
                )

        def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
            # YAML 1.1 reads 010 as octal, which would turn that label, or size, into 8.
            if re.fullmatch(r"0[0-9]+", node.value):
                return node.value
            return super().construct_yaml_int(node)

    Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_yaml_int)
    try:
        # For a string, PyYAML would quote the faulty line, which may hold a password.
        return yaml.load(io.StringIO(text), Loader)
    except (yaml.YAMLError, AttributeError, KeyError, IndexError) as error:  # some tags raise these
        raise ValueError(str(error)) from None


_PARSERS: dict[str, Callable[[str], object]] = {
    ".toml": tomllib.loads,
    ".json": _parse_json,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}
