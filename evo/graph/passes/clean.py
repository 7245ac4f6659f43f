"""Repairs an exported graph, so that onnxruntime can load it and optimise it fully."""

import contextlib

import onnx
from onnx import ModelProto, version_converter

from evo.errors import ModelError
from evo.graph import graphs
from evo.graph.passes.node_names import name_nodes

_OLDEST_OPSET = 7  # that onnxruntime runs in full
_PORTABLE_OPSET, _PORTABLE_IR = 21, 10  # every supported onnxruntime reads these


def clean(model: ModelProto) -> ModelProto:
    """Return the same computation in the form that loads and runs best. May change `model`."""
    if opset_of(model) < _OLDEST_OPSET:
        with contextlib.suppress(ModelError):  # onnxruntime runs some older operators as they are
            model = upgrade(model, _OLDEST_OPSET + 1)
    name_nodes(model.graph)
    _remove_weights_from_inputs(model)
    _lower_versions(model)
    return model


def opset_of(model: ModelProto) -> int:
    """Return the version of the standard operators that a model uses."""
    return next((entry.version for entry in _standard_opsets(model)), _PORTABLE_OPSET)


def upgrade(model: ModelProto, opset: int) -> ModelProto:
    """Convert a model to a newer opset, or raise ModelError."""
    try:
        upgraded = version_converter.convert_version(model, opset)
    except Exception as error:  # RuntimeError, ConvertError or InferenceError
        raise ModelError(
            f"Cannot upgrade the model from opset {opset_of(model)} to {opset}; export it with a "
            f"newer opset. ({error})"
        ) from error
    del upgraded.graph.value_info[:]  # the converter leaves some without a type
    return upgraded


def _standard_opsets(model: ModelProto) -> list[onnx.OperatorSetIdProto]:
    return [entry for entry in model.opset_import if entry.domain in ("", "ai.onnx")]


def _remove_weights_from_inputs(model: ModelProto) -> None:
    """Stop listing weights as inputs: one that can be overridden cannot be folded."""
    weights = graphs.weight_names(model.graph)
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # the first to allow that


def _lower_versions(model: ModelProto) -> None:
    """Declare the lowest opset and IR version in which the graph means the same.

    onnx stamps new files with versions that onnxruntime does not read yet.
    """
    opset = opset_of(model)
    if _PORTABLE_OPSET < opset <= onnx.defs.onnx_opset_version() and not model.functions:
        used = {node.op_type for node in graphs.nodes(model.graph) if onnx.defs.has(node.op_type)}
        needed = [onnx.defs.get_schema(op, opset).since_version for op in used]
        for entry in _standard_opsets(model):
            entry.version = max([_PORTABLE_OPSET, *needed])
    if model.ir_version > _PORTABLE_IR:
        least = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        model.ir_version = max(_PORTABLE_IR, min(least, model.ir_version))
