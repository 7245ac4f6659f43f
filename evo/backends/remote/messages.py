"""Writes the Open Inference Protocol's requests, and compares its metadata with a local model."""

import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evo._util.tensors import Tensors, TensorSpec
from evo._util.wire_tensors import DATATYPES, JSON_LENGTH_HEADER, to_binary
from evo.backends.remote.dialect import Dialect, unpadded
from evo.models.model import Model


def inference_request(
    feed: Tensors, outputs: Sequence[TensorSpec], dialect: Dialect, binary: bool
) -> tuple[bytes, dict[str, str]]:
    """Return the body and the headers of a request for these outputs."""
    inputs: list[dict[str, Any]] = []
    for name, array in feed.items():
        shape = (*array.shape, 1) if name in dialect.padded_inputs else array.shape
        entry = {"name": name, "shape": shape, "datatype": DATATYPES[array.dtype]}
        if binary:
            inputs.append({**entry, "parameters": {"binary_data_size": array.nbytes}})
        else:
            inputs.append({**entry, "data": array.ravel().tolist()})
    options = {"parameters": {"binary_data": True}} if binary else {}
    # Outputs that come anyway are asked for too, or they would come as JSON.
    names = [*(spec.name for spec in outputs), *dialect.further_outputs]
    document = {
        "id": str(uuid.uuid4()),  # KServe's JSON replies need one, which models copy from here
        "inputs": inputs,
        "outputs": [{"name": name, **options} for name in names],
    }
    text = json.dumps(document, separators=(",", ":")).encode()
    if not binary:
        return text, {"Content-Type": "application/json"}
    body = b"".join([text, *(map(to_binary, feed.values()))])
    return body, {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(text))}


def find_mismatch(
    metadata: Mapping[str, Any], model: Model, quote: Callable[[object], str]
) -> str | None:
    """Say how a server's model differs from the local one, if it does. It may have more outputs."""
    sent_shapes = (model.expected_shapes() or {}) if model.image_input else {}
    for kind, specs in ("input", model.inputs), ("output", model.outputs):
        entries = metadata.get(f"{kind}s")
        if entries in (None, []):  # KServe and MLServer list none unless they are told to
            continue
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            return f"the server's metadata has no list of {kind}s"
        names, wanted = [entry.get("name") for entry in entries], [spec.name for spec in specs]
        has_extra_input = kind == "input" and len(names) > len(wanted)
        if has_extra_input or any(name not in names for name in wanted):
            return f"its {kind}s are {quote(names)} there, and {wanted} here"
        for spec in specs:
            entry = entries[names.index(spec.name)]
            datatype, shape = entry.get("datatype"), unpadded(entry.get("shape"), spec)
            if kind == "input":
                fits = _accepts(shape, sent_shapes.get(spec.name, spec.shape))
            else:
                fits = _may_equal(shape, spec.shape)
            if datatype != DATATYPES[spec.dtype] or not fits:
                return f"the {kind} {spec} is {quote(datatype)} {quote(shape)} there"
    return None


def padded_inputs(metadata: Mapping[str, Any], model: Model) -> frozenset[str]:
    """Return the inputs to which the server has added a dimension. The models must match."""
    shapes = {entry["name"]: entry.get("shape") for entry in metadata.get("inputs") or ()}
    return frozenset(
        spec.name
        for spec in model.inputs
        if unpadded(shapes.get(spec.name), spec) != shapes.get(spec.name)
    )


def _accepts(remote: object, local: Sequence[int | str | None] | None) -> bool:
    """Return whether the server takes every shape that may be sent. It writes -1 for any size."""
    if local is None:
        return True
    if not isinstance(remote, list) or len(remote) != len(local):
        return False
    return all(theirs in (-1, ours) for theirs, ours in zip(remote, local, strict=True))


def _may_equal(remote: object, local: Sequence[int | str | None] | None) -> bool:
    """Return whether two shapes agree in rank, and wherever both fix a size."""
    if local is None:
        return True
    if not isinstance(remote, list) or len(remote) != len(local):
        return False
    pairs = zip(remote, local, strict=True)
    return all(theirs in (-1, ours) for theirs, ours in pairs if isinstance(ours, int))
