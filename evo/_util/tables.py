"""Checks a file's table with pydantic, and words its errors as the rest of Evo does."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, PlainValidator, TypeAdapter, ValidationError, with_config
from pydantic_core import ErrorDetails
from typing_extensions import TypedDict  # pydantic refuses the one in Python 3.11

from evo._util.text import listing, unknown
from evo.errors import ConfigError, EvoError

RULES = ConfigDict(extra="forbid", str_strip_whitespace=True, arbitrary_types_allowed=True)
# By the first word of pydantic's name for the error.
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "text",
    "dict": "a table",
    "finite": "a finite number",
}
_BOUNDS = {"gt": "above", "ge": "at least", "le": "at most"}


def read_table(
    table: object, types: Mapping[str, Any], required: Collection[str] = (), others: Any = None
) -> dict[str, Any]:
    """Return a table's values as their `types`, without its nulls. A number may be in quotes.

    `others` is the type of the keys that `types` lacks, which are otherwise refused.
    """
    if not isinstance(table, dict):
        raise ConfigError(f"expected a table of keys and values, not {table!r:.60}")
    stated = {str(key): value for key, value in table.items()}
    if others:
        types = {**dict.fromkeys(stated, others), **types}
    stated = {key: value for key, value in stated.items() if value is not None or key not in types}
    fields = {key: kind if key in required else NotRequired[kind] for key, kind in types.items()}
    schema = with_config(RULES)(TypedDict("Table", fields))  # type: ignore[operator]
    try:
        values: dict[str, Any] = TypeAdapter(schema).validate_python(stated)
    except ValidationError as failure:
        errors = failure.errors()
        cause = errors[0].get("ctx", {}).get("error")
        raise ConfigError(_describe(errors, stated, types)) from cause
    for key, value in stated.items():
        if isinstance(value, bool) and type(values[key]) in (int, float):  # pydantic gives 0 or 1
            raise ConfigError(f"{key} must be {_EXPECTED[type(values[key]).__name__]}, not {value}")
    return values


def read_by(reader: Callable[[Any], object]) -> Any:
    """Return the type of a key whose value a function reads. Its EvoError gets the key's name."""

    def validate(value: object) -> object:
        try:
            return reader(value)
        except EvoError as error:
            raise ValueError(str(error)) from error.__cause__

    return Annotated[Any, PlainValidator(validate)]


def _describe(errors: list[ErrorDetails], table: Mapping[str, Any], keys: Collection[str]) -> str:
    """Word the first error. An unknown key goes first, since it may be a missing one misspelt."""
    error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    key = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        return unknown("key", key, keys) if keys else f"unknown key {key!r}; there are none"
    if error["type"] == "missing":
        return f"the key {key!r} is missing"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}"
    for bound, limit in error.get("ctx", {}).items():
        if bound in _BOUNDS:
            return f"{key} must be {_BOUNDS[bound]} {limit:,.15g}, not {table[key]!r:.60}"
    kinds = (each["type"].partition("_")[0] for each in errors if each["loc"][0] == key)
    expected = dict.fromkeys(_EXPECTED.get(kind, "a list") for kind in kinds)
    return f"{key} must be {listing(expected)}, not {table[key]!r:.60}"
