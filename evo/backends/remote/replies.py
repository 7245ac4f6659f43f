"""Reads a server's replies, which are untrusted: each size is checked before it is allocated."""

import json
import math
from collections.abc import Callable, Sequence
from http.client import HTTPResponse, IncompleteRead
from typing import Any, NamedTuple

import numpy as np

from evo._util import limits
from evo._util.tensors import Array, Tensors, TensorSpec, oversized
from evo._util.wire_tensors import DATATYPES, JSON_LENGTH_HEADER, from_binary, from_json
from evo.backends.remote.dialect import unpadded
from evo.errors import DeviceError, FrameError

Quote = Callable[[object], str]
"""Makes the server's own text fit for a message."""

_PLAIN_JSON_BYTES = 2**20  # of a reply that has no tensors
_JSON_BYTES_PER_VALUE = 64  # which leaves room for indentation
_FREE_JSON_BYTES = 2**26  # for outputs whose size is not fixed, or that were not asked for
_MAX_RANK = 64  # numpy's
_CHUNK_BYTES = 2**16


class InvalidReply(DeviceError):
    """A reply breaks the protocol, or does not fit the model."""


class Reply(NamedTuple):
    """The outputs that were wanted, in the model's order, and the names of any others."""

    outputs: Tensors
    skipped: tuple[str, ...]


def read_json(response: HTTPResponse) -> dict[str, Any]:
    """Read a reply that holds a JSON object and no tensors."""
    _check_not_compressed(response)
    return _parse_object(_read_to_end(response, _PLAIN_JSON_BYTES))


def read_outputs(response: HTTPResponse, specs: Sequence[TensorSpec], quote: Quote) -> Reply:
    """Read an inference reply, in JSON or with binary tensors."""
    _check_not_compressed(response)
    document = _read_document(response, _json_limit(specs))
    entries = document.get("outputs")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InvalidReply("it has no list of outputs")
    names = [entry.get("name") for entry in entries]
    wanted = {spec.name: spec for spec in specs}
    are_text = all(isinstance(name, str) for name in names)
    if not are_text or any(names.count(name) != 1 for name in wanted):
        raise InvalidReply(f"its outputs are {quote(names)}, not {list(wanted)}")

    outputs = {}
    for entry in entries:  # binary tensors follow the JSON in this order
        if spec := wanted.get(entry["name"]):
            shape = _checked_shape(entry, spec, quote)
            outputs[spec.name] = _read_values(response, entry, spec, shape)
        else:  # OpenVINO Model Server sends every output, whichever were asked for
            _skip_values(response, entry, quote)
    if response.readinto(bytearray(1)):
        raise InvalidReply("more bytes follow its last output")
    skipped = dict.fromkeys(entry["name"] for entry in entries if entry["name"] not in wanted)
    return Reply({name: outputs[name] for name in wanted}, tuple(skipped))


def _check_not_compressed(response: HTTPResponse) -> None:
    # Requests say `Accept-Encoding: identity`, so nothing is ever inflated.
    if response.getheader("Content-Encoding", "identity").lower() != "identity":
        raise InvalidReply("it is compressed, which was not asked for")


def _json_limit(specs: Sequence[TensorSpec]) -> int:
    """Return the most bytes that the JSON of a reply with these outputs may have."""
    fixed_shapes = [spec.shape or () for spec in specs if spec.static]
    values = sum(
        math.prod(size for size in shape if isinstance(size, int)) for shape in fixed_shapes
    )
    return min(values * _JSON_BYTES_PER_VALUE + _FREE_JSON_BYTES, limits.TENSOR_BYTES)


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
    datatype, shape = entry.get("datatype"), unpadded(entry.get("shape"), spec)
    if not (
        datatype == DATATYPES[spec.dtype]
        and isinstance(shape, list)
        and len(shape) <= _MAX_RANK
        and all(map(_is_size, shape))
        and spec.fits(tuple(shape))
    ):
        raise InvalidReply(f"it has {quote(datatype)} {quote(shape)} for the output {spec}")
    # numpy refuses huge dimensions even beside one of 0.
    size = math.prod(filter(None, shape)) * spec.dtype.itemsize
    if size > limits.TENSOR_BYTES:
        raise InvalidReply(oversized(f"its output {spec.name!r}", size).rstrip("."))
    return tuple(shape)


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value <= limits.TENSOR_BYTES


def _skip_values(response: HTTPResponse, entry: dict[str, Any], quote: Quote) -> None:
    """Read past an output's bytes, if it has any, and keep none of them."""
    parameters = entry.get("parameters")
    size = parameters.get("binary_data_size", 0) if isinstance(parameters, dict) else 0
    if not _is_size(size):
        raise InvalidReply(f"its output {quote(entry['name'])} has {quote(size)} bytes")
    for start in range(0, size, _CHUNK_BYTES):
        _read_exactly(response, min(_CHUNK_BYTES, size - start))


def _read_values(
    response: HTTPResponse, entry: dict[str, Any], spec: TensorSpec, shape: tuple[int, ...]
) -> Array:
    """Return an output's array, from its JSON or from the reply's next bytes."""
    count, parameters = math.prod(shape), entry.get("parameters")
    invalid = InvalidReply(f"its output {spec.name!r} is not {count:,} values of {spec.dtype}")
    try:
        if not (isinstance(parameters, dict) and "binary_data_size" in parameters):
            return from_json(spec.name, entry.get("data"), shape, spec.dtype)
        size = count * spec.dtype.itemsize
        if parameters["binary_data_size"] != size:
            raise invalid
        return from_binary(spec.name, _read_exactly(response, size).data, shape, spec.dtype)
    except FrameError:  # the decoders blame a frame, but here the server is at fault
        raise invalid from None
