"""One file for each operation, which emits its loops for given shapes and strides."""

from collections.abc import Callable
from typing import Any

from evo.compiler import operations
from evo.compiler.codegen.kernel import Kernel
from evo.compiler.kernels import (
    attention,
    band,
    convolution,
    elementwise,
    grid_sample,
    interleave,
    lookup,
    matrix_product,
    narrow_convolution,
    normalise,
    ranking,
    reduce,
    resample,
    row_quantisation,
    running_sum,
    window,
    winograd,
    winograd_product,
)

_EMITTERS: dict[type[operations.Operation], Callable[[Kernel, Any], None]] = {
    operations.Attention: attention.emit,
    operations.Band: band.emit,
    operations.Convolution: convolution.emit,
    operations.Depthwise: window.emit_depthwise,
    operations.Elementwise: elementwise.emit,
    operations.GridSample: grid_sample.emit,
    operations.Interleave: interleave.emit,
    operations.Lookup: lookup.emit,
    operations.MatrixProduct: matrix_product.emit,
    operations.NarrowConvolution: narrow_convolution.emit,
    operations.Normalise: normalise.emit,
    operations.Pool: window.emit_pool,
    operations.QuantiseRows: row_quantisation.emit_quantiser,
    operations.Ranking: ranking.emit,
    operations.Reduce: reduce.emit,
    operations.Resample: resample.emit,
    operations.RowQuantisedConvolution: row_quantisation.emit_convolution,
    operations.RunningSum: running_sum.emit,
    operations.WinogradConvolution: winograd.emit,
    operations.WinogradProduct: winograd_product.emit,
}


def emit(kernel: Kernel, operation: operations.Operation) -> None:
    _EMITTERS[type(operation)](kernel, operation)
