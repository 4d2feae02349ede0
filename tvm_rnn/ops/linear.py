"""Products with constant weights, and lookups in constant tables."""

from dataclasses import dataclass

import numpy as np
import tvm
from tvm import te, tirx
from tvm.ir import Expr

from tvm_rnn.ops.approximations import ROUNDER

# dot4(a, b): the dot product of the four int8 values in each of two int32 words.
DOT4 = "tirx.tvm_rnn_dot4"
tvm.get_global_func("ir.RegisterOp")(DOT4, "The dot product of two words of four int8 values")
tvm.ir.register_op_attr(DOT4, "TVectorizable", True)
tvm.ir.register_op_attr(DOT4, "TCallEffectKind", tirx.CallEffectKind.Pure.value)


@dataclass(frozen=True, eq=False)
class Dense:
    """y = x @ weight.T + bias, over the last axis of x."""

    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Embedding:
    """y = table[ids] + bias, for ids that are known to be in range."""

    table: np.ndarray
    bias: np.ndarray | None = None


def product(x: te.Tensor, weight: te.Tensor) -> te.Tensor:
    """x [rows, depth] times weights stored as [panels, depth, columns], in any floating-point type."""
    panels, depth, columns = weight.shape
    k = te.reduce_axis((0, depth), "k")
    shape = x.shape[0], panels, columns
    return te.compute(shape, lambda r, p, j: te.sum(x[r, k] * weight[p, k, j].astype("float32"), k), "sums")


def quantized_product(
    corrected: bool,
    x: te.Tensor,
    x_scale: te.Tensor,
    x_correction: te.Tensor,
    weight: te.Tensor,
    weight_scale: te.Tensor,
) -> te.Tensor:
    """The same product on words of four int8 values: exact within each block, then scaled in float32.

    Where the weights are stored with an offset, `x_correction` takes its share out again.
    """
    panels, blocks, words, columns = weight.shape
    k, block = te.reduce_axis((0, words), "k"), te.reduce_axis((0, blocks), "block")

    def dot(b: Expr, r: Expr, p: Expr, j: Expr) -> Expr:
        return te.sum(tirx.call_intrin("int32", DOT4, x[r, b * words + k], weight[p, b, k, j]), k)

    def scaled(r: Expr, p: Expr, j: Expr) -> Expr:
        exact = dots[block, r, p, j] + x_correction[r, block] if corrected else dots[block, r, p, j]
        return te.sum(exact.astype("float32") * weight_scale[p, block, j] * x_scale[r, block], block)

    dots = te.compute((blocks, x.shape[0], panels, columns), dot, "dots")
    return te.compute((x.shape[0], panels, columns), scaled, "sums")


def add_bias(sums: te.Tensor, bias: te.Tensor) -> te.Tensor:
    return te.compute(sums.shape, lambda r, p, j: sums[r, p, j] + bias[p, j], "y")


def quantize(x: te.Tensor, groups: te.Tensor, weight_offset: int) -> tuple[te.Tensor, ...]:
    """x [blocks, size] as int8 values, then each block's scale, and its correction for the weights' offset.

    `groups` is x again, as integers that each hold one or two neighbours. The scale brings the magnitudes in each
    group to a sum of at most 127, before rounding.
    """
    blocks, size = x.shape
    group, k = te.reduce_axis((0, groups.shape[1]), "group"), te.reduce_axis((0, size), "k")

    def peak_of(b: Expr) -> Expr:
        members = (groups[b, group] >> shift for shift in range(0, 8 * np.dtype(str(groups.dtype)).itemsize, 32))
        first, *others = (tirx.abs(tirx.reinterpret("float32", member.astype("int32"))) for member in members)
        # As integers, magnitudes keep their order and NaN is the largest, so a NaN reaches the scale.
        return te.max(tirx.reinterpret("int32", sum(others, first)), group)

    def rounded(b: Expr, i: Expr) -> Expr:
        return tirx.reinterpret("int32", x[b, i] * (1 / scale[b]) + ROUNDER).astype("int8")

    peak, least = te.compute((blocks,), peak_of, "peak"), tirx.const(1e-30, "float32")  # zeros must not divide by zero
    scale = te.compute((blocks,), lambda b: te.max(tirx.reinterpret("float32", peak[b]), least) * (1 / 127), "scale")
    values = te.compute(x.shape, rounded, "values")
    if not weight_offset:
        return values, scale, te.placeholder((blocks,), "int32", "correction")
    return (
        values,
        scale,
        te.compute((blocks,), lambda b: te.sum(values[b, k].astype("int32") * -weight_offset, k), "correction"),
    )


def table_row(row: te.Tensor, scale: te.Tensor | None, bias: te.Tensor | None, block: int) -> te.Tensor:
    """One row of an embedding table, widened to float32."""

    def element(j: Expr) -> Expr:
        value = row[j].astype("float32")
        value = value if scale is None else value * scale[j // block]
        return value if bias is None else value + bias[j]

    return te.compute(row.shape, element, "y")
