"""Reads a server's replies, which are untrusted: each size is checked before it is allocated."""

import json
import math
from collections.abc import Callable, Sequence
from http.client import HTTPResponse, IncompleteRead
from typing import Any

import numpy as np

from evo._util import limits
from evo._util.tensors import Array, Tensors, TensorSpec, oversized
from evo.backends.remote.messages import DATATYPES, JSON_LENGTH_HEADER
from evo.errors import DeviceError

Quote = Callable[[object], str]
"""Makes the server's own text fit for a message."""

_PLAIN_JSON_BYTES = 2**20  # of a reply's JSON, apart from the values of tensors
_JSON_BYTES_PER_VALUE = 64  # which leaves room for indentation
_FREE_JSON_BYTES = 2**26  # of the values, if an output's size is not fixed
_MAX_RANK = 64  # numpy's
_CHUNK_BYTES = 2**16


class InvalidReply(DeviceError):
    """A reply breaks the protocol, or does not fit the model."""


def read_json(response: HTTPResponse) -> dict[str, Any]:
    """Read a reply that holds a JSON object and no tensors."""
    _check_not_compressed(response)
    return _parse_object(_read_to_end(response, _PLAIN_JSON_BYTES))


def read_outputs(response: HTTPResponse, specs: Sequence[TensorSpec], quote: Quote) -> Tensors:
    """Read an inference reply, in JSON or with binary tensors. Return them in the model's order."""
    _check_not_compressed(response)
    document = _read_document(response, _json_limit(specs))
    entries = document.get("outputs")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InvalidReply("it has no list of outputs")
    names = [entry.get("name") for entry in entries]
    wanted = {spec.name: spec for spec in specs}
    if len(names) != len(wanted) or any(name not in names for name in wanted):
        raise InvalidReply(f"its outputs are {quote(names)}, not {list(wanted)}")

    outputs = {}
    for entry in entries:  # binary tensors follow the JSON in this order
        spec = wanted[entry["name"]]
        shape = _checked_shape(entry, spec, quote)
        parameters = entry.get("parameters")
        if isinstance(parameters, dict) and "binary_data_size" in parameters:
            outputs[spec.name] = _read_binary(response, parameters["binary_data_size"], spec, shape)
        else:
            outputs[spec.name] = _from_json(entry.get("data"), spec, shape)
    if response.readinto(bytearray(1)):
        raise InvalidReply("more bytes follow its last output")
    return {name: outputs[name] for name in wanted}


def _check_not_compressed(response: HTTPResponse) -> None:
    # Requests say `Accept-Encoding: identity`, so nothing is ever inflated.
    if response.getheader("Content-Encoding", "identity").lower() != "identity":
        raise InvalidReply("it is compressed, which was not asked for")


def _json_limit(specs: Sequence[TensorSpec]) -> int:
    """Return the most bytes that the JSON of a reply with these outputs may have."""
    values = sum(
        math.prod(map(int, filter(None, spec.shape or ()))) for spec in specs if spec.static
    )
    free = 0 if all(spec.static for spec in specs) else _FREE_JSON_BYTES
    return min(_PLAIN_JSON_BYTES + values * _JSON_BYTES_PER_VALUE + free, limits.TENSOR_BYTES)


def _read_document(response: HTTPResponse, limit: int) -> dict[str, Any]:
    """Read the JSON part of an inference reply, and leave any binary tensors unread."""
    stated = response.getheader(JSON_LENGTH_HEADER)
    if stated is None:
        return _parse_object(_read_to_end(response, limit))
    if not (stated.isdecimal() and len(stated) < 20 and int(stated) <= limit):
        raise InvalidReply(f"its {JSON_LENGTH_HEADER} is not a number of at most {limit:,}")
    return _parse_object(_read_exactly(response, int(stated)).tobytes())


def _read_to_end(response: HTTPResponse, limit: int) -> bytearray:
    """Read the rest of a reply, unless that is more than `limit` bytes."""
    body, chunk = bytearray(), memoryview(bytearray(_CHUNK_BYTES))
    while len(body) + (response.length or 0) <= limit:
        # Unlike readinto, read takes all that comes after a chunk whose stated size is negative.
        count = response.readinto(chunk)
        if not count and response.length:
            raise IncompleteRead(b"", response.length)
        if not count:
            return body
        body += chunk[:count]
    raise InvalidReply(f"its JSON is longer than the limit of {limit:,} bytes")


def _read_exactly(response: HTTPResponse, size: int) -> Array:
    """Read `size` bytes into a new array, whose memory is touched only as they arrive."""
    if response.length is not None and response.length < size:
        raise InvalidReply("it is shorter than the sizes that it states")
    data = np.empty(size, np.uint8)
    unfilled = data.data
    while len(unfilled):
        count = response.readinto(unfilled)
        if not count:
            raise IncompleteRead(b"", len(unfilled))
        unfilled = unfilled[count:]
    return data


def _parse_object(text: bytes | bytearray) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidReply("it is not JSON") from None
    if not isinstance(document, dict):
        raise InvalidReply("it is not a JSON object")
    return document


def _checked_shape(entry: dict[str, Any], spec: TensorSpec, quote: Quote) -> tuple[int, ...]:
    """Return an output's shape, once its type, shape and size are known to fit the model."""
    datatype, shape = entry.get("datatype"), entry.get("shape")
    is_shape = (
        isinstance(shape, list)
        and len(shape) <= _MAX_RANK
        and all(type(size) is int and 0 <= size <= limits.TENSOR_BYTES for size in shape)
    )
    if datatype != DATATYPES[spec.dtype.name] or not (
        is_shape and spec.fits(tuple(entry["shape"]))
    ):
        raise InvalidReply(f"it has {quote(datatype)} {quote(shape)} for the output {spec}")
    # numpy refuses huge dimensions even beside one of 0.
    size = math.prod(filter(None, entry["shape"])) * spec.dtype.itemsize
    if size > limits.TENSOR_BYTES:
        raise InvalidReply(oversized(f"its output {spec.name!r}", size).rstrip("."))
    return tuple(entry["shape"])


def _read_binary(
    response: HTTPResponse, stated: object, spec: TensorSpec, shape: tuple[int, ...]
) -> Array:
    size = math.prod(shape) * spec.dtype.itemsize
    if stated != size:
        raise InvalidReply(
            f"the binary_data_size of {spec.name!r} is not {size:,}, as its shape is"
        )
    data = _read_exactly(response, size)
    if spec.dtype.kind == "b":
        return data.astype(bool).reshape(shape)
    return data.view(spec.dtype).reshape(shape)


def _from_json(data: object, spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    """Convert a flat or nested list to an array, if no value has to be narrowed or parsed."""
    count = math.prod(shape)
    invalid = InvalidReply(f"the data of {spec.name!r} is not {count:,} values of {spec.dtype}")
    if not isinstance(data, list):
        raise invalid
    allowed = {"b": {bool}, "i": {int}, "u": {int}}.get(spec.dtype.kind, {int, float})
    try:
        values = np.array(data, object).ravel()  # as objects, so one long string widens nothing
        if values.size != count or not set(map(type, values)) <= allowed:
            raise invalid
        with np.errstate(over="raise"):
            return np.array(values.tolist(), spec.dtype).reshape(shape)
    except (ValueError, OverflowError, FloatingPointError):
        raise invalid from None
