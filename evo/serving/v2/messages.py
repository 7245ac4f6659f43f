"""Decodes an inference request for a model, and encodes the reply."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError

from evo._util import wire_tensors
from evo._util.tensors import Tensors, TensorSpec, check_feed
from evo._util.text import unknown
from evo._util.wire_tensors import JSON_LENGTH_HEADER
from evo.errors import FrameError
from evo.serving.v2.schema import InferenceRequest, OutputParameters, RequestInput

VERSION = "1"  # an engine has only one
_LARGE_JSON_BYTES = 2**18
_MAX_JSON_CONTAINERS = 500_000  # each takes some 20 times the memory of its two brackets


@dataclass(frozen=True)
class Call:
    """A checked request: the model's inputs, and what the reply must hold."""

    id: str | None
    feed: Tensors
    is_binary: dict[str, bool]  # for each output that is wanted, in order


def describe_tensor(spec: TensorSpec) -> dict[str, Any]:
    """Return a tensor's metadata. A dynamic dimension is -1, and so is a shape of unknown rank."""
    sizes = (None,) if spec.shape is None else spec.shape
    return {
        "name": spec.name,
        "datatype": wire_tensors.DATATYPES.get(spec.dtype, spec.dtype.name.upper()),
        "shape": [size if isinstance(size, int) else -1 for size in sizes],
    }


def decode_request(
    body: bytes, json_length: int, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Call:
    """Decode a body whose JSON is followed by any binary data, or raise FrameError."""
    request = _parse_json(body[:json_length])
    binary = memoryview(body)[json_length:]
    specs = {spec.name: spec for spec in inputs}
    feed: Tensors = {}
    for given in request.inputs:
        if given.name not in specs:
            raise FrameError(f"The request has an {unknown('input', given.name[:100], specs)}")
        if given.name in feed:
            raise FrameError(f"The request has the input {given.name!r} twice.")
        spec, shape = specs[given.name], tuple(given.shape)
        _check_description(given, spec)
        size = given.parameters.binary_data_size if given.parameters else None
        if (size is None) == (given.data is None):
            raise FrameError(f"Input {spec.name!r} needs one of 'data' and 'binary_data_size'.")
        if size is None:
            feed[spec.name] = wire_tensors.from_json(spec.name, given.data, shape, spec.dtype)
            continue
        if size > len(binary):
            raise FrameError(
                f"Input {spec.name!r} has binary_data_size {size:,}, but only {len(binary):,} "
                f"bytes are left for it. {JSON_LENGTH_HEADER} must say where the JSON ends."
            )
        feed[spec.name] = wire_tensors.from_binary(spec.name, binary[:size], shape, spec.dtype)
        binary = binary[size:]
    if binary:
        raise FrameError(f"The body has {len(binary):,} bytes that no binary_data_size claims.")
    return Call(request.id, check_feed(inputs, feed), _wanted_outputs(request, outputs))


def encode_reply(model: str, call: Call, outputs: Tensors) -> tuple[bytes, int | None]:
    """Return a reply's body, and the length of its JSON if binary data follows that."""
    entries, binary = [], []
    for name, is_binary in call.is_binary.items():
        array = outputs[name]
        if not isinstance(array, np.ndarray) or array.dtype not in wire_tensors.DATATYPES:
            raise FrameError(
                f"The protocol has no datatype for output {name!r}; list the others in 'outputs'."
            )
        entry = {
            "name": name,
            "datatype": wire_tensors.DATATYPES[array.dtype],
            "shape": array.shape,
        }
        if is_binary:
            binary.append(wire_tensors.to_binary(array))
            entries.append(_with_member(entry, "parameters", _size_parameter(binary[-1])))
        else:
            entries.append(_with_member(entry, "data", wire_tensors.to_json(array)))
    fields = {"model_name": model, "model_version": VERSION}
    if call.id is not None:
        fields["id"] = call.id
    text = _with_member(fields, "outputs", b"[%b]" % b",".join(entries))
    return b"".join([text, *binary]), len(text) if binary else None


def _size_parameter(data: bytes) -> bytes:
    return json.dumps({"binary_data_size": len(data)}).encode()


def _with_member(fields: dict[str, Any], name: str, encoded: bytes) -> bytes:
    """Return a JSON object of `fields` and one more member, which is JSON already."""
    return b'%b, "%b": %b}' % (json.dumps(fields)[:-1].encode(), name.encode(), encoded)


def _parse_json(text: bytes) -> InferenceRequest:
    if text.count(b"[") + text.count(b"{") > _MAX_JSON_CONTAINERS:
        raise FrameError(
            f"The JSON has more than {_MAX_JSON_CONTAINERS:,} opening brackets. Send flat data, or "
            f"binary tensors with the header {JSON_LENGTH_HEADER}."
        )
    # The parser holds the GIL, and so the event loop, except while it calls Python code.
    hooks: dict[str, Any] = {}
    if len(text) > _LARGE_JSON_BYTES:
        hooks = {"parse_float": lambda word: float(word), "parse_int": lambda word: int(word)}
    try:
        document = json.loads(text, **hooks)
    except (ValueError, RecursionError) as error:
        raise FrameError(
            f"The body is not valid JSON: {error}. Binary tensors need the header "
            f"{JSON_LENGTH_HEADER}, and an image goes to /v1/engines/NAME/predict."
        ) from None
    try:
        return InferenceRequest.model_validate(document)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"])) or "JSON"
        if fault["type"] == "missing":
            raise FrameError(f"The request lacks the field {place!r}.") from None
        cause = "it must be an object" if fault["type"] == "model_type" else fault["msg"].lower()
        raise FrameError(f"The request's {place} is invalid: {cause}.") from None


def _check_description(given: RequestInput, spec: TensorSpec) -> None:
    """Check an input's datatype and shape before any memory is spent on its data."""
    if spec.dtype not in wire_tensors.DATATYPES:
        raise FrameError(f"The protocol has no datatype for the model's input {spec}.")
    wanted = describe_tensor(spec)
    if given.datatype != wanted["datatype"]:
        raise FrameError(
            f"Input {spec.name!r} must have datatype {wanted['datatype']}, "
            f"not {given.datatype!r:.40}."
        )
    if not spec.fits(tuple(given.shape)):
        raise FrameError(
            f"Input {spec.name!r} must have shape {wanted['shape']}, not {given.shape}."
        )


def _wanted_outputs(request: InferenceRequest, outputs: Sequence[TensorSpec]) -> dict[str, bool]:
    names = [spec.name for spec in outputs]
    all_binary = bool(request.parameters and request.parameters.binary_data_output)
    if not request.outputs:
        return dict.fromkeys(names, all_binary)
    is_binary: dict[str, bool] = {}
    for output in request.outputs:
        if output.name not in names:
            raise FrameError(f"The request has an {unknown('output', output.name[:100], names)}")
        if output.name in is_binary:
            raise FrameError(f"The request asks for the output {output.name!r} twice.")
        parameters = output.parameters or OutputParameters()
        if parameters.classification or parameters.shared_memory_region is not None:
            raise FrameError(
                "This server lacks Triton's classification and shared memory extensions. Ask for "
                f"{output.name!r} as a plain tensor; /v1/engines/NAME/predict gives labels."
            )
        chosen = parameters.binary_data
        is_binary[output.name] = all_binary if chosen is None else chosen
    return is_binary
