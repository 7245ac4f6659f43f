"""Converts between arrays and the Open Inference Protocol's tensor data, in JSON or binary."""

import json
import math
import struct
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from evo._util.tensors import Array
from evo.errors import FrameError

DATATYPES: dict[np.dtype[Any], str] = {
    np.dtype(np.bool_): "BOOL",
    **{np.dtype(f"uint{bits}"): f"UINT{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"int{bits}"): f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): f"FP{bits}" for bits in (16, 32, 64)},
    np.dtype(ml_dtypes.bfloat16): "BF16",
    np.dtype(object): "BYTES",
}
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
BINARY_EXTENSION = "binary_tensor_data"
_LENGTH = struct.Struct("<I")  # comes before each element of a BYTES tensor
_VALUES_PER_STEP = 2**15  # one call holds the GIL, and so the event loop, until it returns
_NOT_TEXT = "Input {!r} must hold UTF-8 text, as ONNX strings do."
_JSON_TYPES: dict[str, tuple[set[type], str]] = {  # by numpy's kind; any other is a float
    "b": ({bool}, "true or false"),
    "i": ({int}, "whole numbers"),
    "u": ({int}, "whole numbers"),
    "O": ({str}, "strings"),
}


def from_json(name: str, data: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return the array for flat or nested JSON values. No value is clipped or truncated."""
    values = _flatten(name, data, shape)
    allowed, wanted = _JSON_TYPES.get(dtype.kind, ({int, float}, "numbers"))
    array = np.empty(len(values), dtype)
    for start in range(0, len(values), _VALUES_PER_STEP):
        step = values[start : start + _VALUES_PER_STEP]
        if not set(map(type, step)) <= allowed:
            wrong = next(value for value in step if type(value) not in allowed)
            shown = "a list or an object" if isinstance(wrong, list | dict) else json.dumps(wrong)
            raise FrameError(f"Input {name!r} must hold {wanted}, not {shown:.40}.")
        try:
            array[start : start + len(step)] = _convert(step, dtype)
        except UnicodeEncodeError:
            raise FrameError(_NOT_TEXT.format(name)) from None
        except OverflowError:
            raise FrameError(
                f"Input {name!r} has a value outside the range of {DATATYPES[dtype]}."
            ) from None
    return _reshape(name, array, shape)


def from_binary(name: str, data: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return the array for little-endian, row-major bytes. It shares them if they are aligned."""
    count = math.prod(shape)
    if dtype.kind == "O":
        return _reshape(name, np.array(_read_strings(name, data, count), object), shape)
    if len(data) != count * dtype.itemsize:
        raise FrameError(
            f"Input {name!r} has {len(data):,} bytes, but {DATATYPES[dtype]} of shape "
            f"{list(shape)} takes {count * dtype.itemsize:,}."
        )
    if dtype.kind == "b" and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise FrameError(f"Input {name!r} is BOOL, so each of its bytes must be 0 or 1.")
    return _reshape(name, np.require(np.frombuffer(data, dtype), requirements="A"), shape)


def to_json(array: Array) -> bytes:
    """Return an array's values as a flat JSON list."""
    return b"[" + b",".join(_json_steps(array.ravel())) + b"]"


def to_binary(array: Array) -> bytes:
    """Return an array's values as little-endian, row-major bytes."""
    if array.dtype.kind != "O":
        return array.tobytes()
    strings = (text.encode() for text in array.flat)
    return b"".join(_LENGTH.pack(len(string)) + string for string in strings)


def _convert(values: list[Any], dtype: np.dtype[Any]) -> Array:
    """Return JSON values as an array, or raise OverflowError or UnicodeEncodeError."""
    if dtype.kind == "O":
        "".join(values).encode()  # JSON can hold half of a surrogate pair, and UTF-8 cannot
    if dtype.kind in _JSON_TYPES:
        return np.array(values, dtype)
    exact = np.array(values, np.float64)
    with np.errstate(over="ignore"):  # which bfloat16 would not report
        rounded = exact.astype(dtype)
    if (np.isinf(rounded) != np.isinf(exact)).any():
        raise OverflowError
    return rounded


def _json_steps(flat: Array) -> Iterator[bytes]:
    for start in range(0, flat.size, _VALUES_PER_STEP):
        values = flat[start : start + _VALUES_PER_STEP].tolist()
        yield json.dumps(values, separators=(",", ":"))[1:-1].encode()


def _flatten(name: str, data: object, shape: tuple[int, ...]) -> list[Any]:
    """Return the values of a list that is either flat, or nested exactly as `shape` says."""
    if not isinstance(data, list):
        if shape:
            raise FrameError(f"The data of input {name!r} must be a list.")
        return [data]
    if len(shape) < 2 or not (data and isinstance(data[0], list)):
        if len(data) != math.prod(shape):
            raise FrameError(
                f"Input {name!r} has {len(data):,} values, but shape {list(shape)} takes "
                f"{math.prod(shape):,}."
            )
        return data
    rows: list[Any] = [data]
    for axis, size in enumerate(shape):
        if not all(isinstance(row, list) and len(row) == size for row in rows):
            raise FrameError(
                f"The nested data of input {name!r} does not have shape {list(shape)}: each list "
                f"at depth {axis + 1} must have {size} items."
            )
        rows = [item for row in rows for item in row]
    return rows


def _read_strings(name: str, data: memoryview, count: int) -> list[str]:
    strings: list[str] = []
    end = 0
    while len(strings) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        try:
            strings.append(str(data[start:end], "utf-8"))
        except UnicodeDecodeError:
            raise FrameError(_NOT_TEXT.format(name)) from None
    if len(strings) != count or end != len(data):
        raise FrameError(
            f"The {len(data):,} bytes of input {name!r} are not the {count:,} strings of its "
            "shape, each after its 4-byte length."
        )
    return strings


def _reshape(name: str, flat: Array, shape: tuple[int, ...]) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError:  # an empty tensor's other dimensions can be of any size
        raise FrameError(f"Input {name!r} has the impossible shape {list(shape)}.") from None
