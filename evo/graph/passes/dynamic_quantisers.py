"""Turns dynamically quantised layers back into float ones.

Such a layer is DynamicQuantizeLinear, ConvInteger or MatMulInteger, a Cast, and a Mul by two
scales. Finding one range for a whole input takes a pass over it, and one outlier spoils it. So the
layer gets the float input, as if that had a scale of 1. A matrix product is marked, so that the
compiler may give each row a range of its own. A convolution is not, as detectors lose boxes by it.
"""

from collections import defaultdict

from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from evo._util.tensors import Array
from evo.graph import graphs
from evo.graph.by_row import MARK

_PRODUCTS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def along_axis(values: Array, rank: int, axis: int) -> Array:
    """Shape one value, or one for each position of an axis, to broadcast against a tensor."""
    if values.size == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank))


def remove_dynamic_quantisers(model: ModelProto) -> ModelProto:
    """Rewrite in floats each dynamically quantised layer whose inner values nothing else reads."""
    matcher = _Matcher(model)
    replacements: dict[str, NodeProto | None] = {}  # by the node's first output
    constants = []
    for quantiser in model.graph.node:
        if quantiser.op_type != "DynamicQuantizeLinear" or not matcher.is_removable(quantiser):
            continue
        integers, scale, _ = quantiser.output
        replacements[integers] = None
        for rescaling in matcher.readers[scale]:
            [factor] = (name for name in rescaling.input if name != scale)
            replacements[rescaling.output[0]] = None
            constants.append(numpy_helper.from_array(matcher.value(factor), rescaling.output[0]))
        for product in matcher.readers[integers]:
            op, result = _PRODUCTS[product.op_type], product.output[0]
            _, name, _, zero, *_ = *product.input, ""
            weights = matcher.value(name).astype("f")
            if zero:
                weights -= along_axis(matcher.value(zero), weights.ndim, 0 if op == "Conv" else -1)
            suffix = MARK if op == "MatMul" else "#weights"
            constants.append(numpy_helper.from_array(weights, result + suffix))
            inputs, attributes = (
                [quantiser.input[0], constants[-1].name],
                graphs.attributes(product),
            )
            replacements[result] = helper.make_node(
                op, inputs, [result], product.name, **attributes
            )
    if not replacements:
        return model
    nodes = (replacements.get(node.output[0], node) for node in model.graph.node)
    return graphs.rebuild(model, filter(None, nodes), constants)


class _Matcher:
    """Recognises the nodes that make up a dynamically quantised layer."""

    def __init__(self, model: ModelProto) -> None:
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.readers = defaultdict[str, list[NodeProto]](list)
        for node in model.graph.node:
            for name in graphs.input_names(node):
                self.readers[name].append(node)
        for value in model.graph.output:
            self.readers[value.name].append(helper.make_node("GraphOutput", [value.name], ["-"]))

    def value(self, name: str) -> Array:
        """Return a constant's value."""
        return numpy_helper.to_array(self._constants[name])

    def is_removable(self, quantiser: NodeProto) -> bool:
        """Whether a quantiser feeds only integer products, each of them rescaled exactly once."""
        integers, scale, zero = quantiser.output
        products, rescalings = self.readers[integers], self.readers[scale]
        sums = {self._float_result(product, integers, zero) for product in products}
        if "" in sums or len(self.readers[zero]) != len(products):
            return False
        if not all(x.op_type == "Mul" and self._constants.keys() & {*x.input} for x in rescalings):
            return False
        scales = {rescaling.output[0] for rescaling in rescalings}
        return all(
            reader.op_type == "Mul" and sums & {*reader.input} and scales & {*reader.input}
            for name in sums | scales
            for reader in self.readers[name]
        )

    def _float_result(self, product: NodeProto, integers: str, zero: str) -> str:
        """Return the name of a product's result cast to float, or "" if it has another form."""
        source, weights, source_zero, weight_zero, *_ = *product.input, "", "", ""
        is_product = product.op_type in _PRODUCTS and (source, source_zero) == (integers, zero)
        if not is_product or not self._constants.keys() >= {weights, weight_zero or weights}:
            return ""
        match self.readers[product.output[0]]:
            case [cast] if (
                cast.op_type == "Cast" and graphs.attributes(cast)["to"] == TensorProto.FLOAT
            ):
                return cast.output[0]
        return ""
