"""Products with constant weights, and lookups in constant tables."""

from dataclasses import dataclass

import numpy as np
from tvm import te, tirx
from tvm.ir import Expr

from tvm_rnn.ops.approximations import ROUNDER, register
from tvm_rnn.ops.base import Dim, Operator, Port, TuningKey

# dot(weight, *xs): the dot product of the int8 values in a word of weights with as many in `xs`, which may come in
# smaller parts. A word of 64 bits is multiplied by two rows' xs, and gives an int32 for each.
DOT = register("tirx.tvm_rnn_dot")

# A block of inputs is scaled to below twice this before it is rounded to half precision, which then holds values
# a million times smaller than the block's largest with all their bits.
HALF_PEAK = 64


@dataclass(frozen=True, eq=False)
class Linear(Operator):
    """y = x @ weight.T + bias, over the last axis of x."""

    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray | None = None

    def inputs(self, *sizes: Dim) -> dict[str, Port]:
        return {"x": Port([*sizes, self.weight.shape[1]])}

    def outputs(self, *sizes: Dim) -> dict[str, Port]:
        return {"y": Port([*sizes, len(self.weight)])}


@dataclass(frozen=True, eq=False)
class Lookup(Operator):
    """y = table[ids] + bias, for ids that are known to be in range."""

    table: np.ndarray
    bias: np.ndarray | None = None

    def inputs(self, *sizes: Dim) -> dict[str, Port]:
        return {"ids": Port(sizes, "int64")}

    def outputs(self, *sizes: Dim) -> dict[str, Port]:
        return {"y": Port([*sizes, self.table.shape[1]])}

    @property
    def tuning_key(self) -> TuningKey:
        return TuningKey("embedding", [self.table.shape[1]], self.table.shape[1], batched=False)

    def sample(self, rng: np.random.Generator, *sizes: int) -> dict[str, np.ndarray]:
        return {"ids": rng.integers(len(self.table), size=sizes)}


# In the products below, x is [rows, blocks, steps] and the weights are [panels, blocks, steps, columns]. Only the first
# `depth` steps exist, so the last block may be short.


def _within(depth: int, weight: te.Tensor, block: Expr, step: Expr, term: Expr) -> Expr:
    blocks, steps = weight.shape[1:3]
    if depth == blocks * steps:
        return term
    return tirx.if_then_else(block * steps + step < depth, term, tirx.const(0, term.ty.dtype))


def float_product(depth: int, x: te.Tensor, weight: te.Tensor) -> te.Tensor:
    """In float32, with weights of any floating-point type. Integers are the bits of half-precision ones."""
    panels, blocks, steps, columns = weight.shape
    b, k = te.reduce_axis((0, blocks), "block"), te.reduce_axis((0, steps), "step")

    def total(r: Expr, p: Expr, j: Expr) -> Expr:
        value = tirx.reinterpret("float16", weight[p, b, k, j]) if weight.dtype == "int16" else weight[p, b, k, j]
        return te.sum(_within(depth, weight, b, k, x[r, b, k] * value.astype("float32")), [b, k])

    return te.compute((x.shape[0], panels, columns), total, "sums")


def half_product(depth: int, x: te.Tensor, x_scale: te.Tensor, weight: te.Tensor) -> te.Tensor:
    """In half precision within each block, then scaled and summed in float32."""
    panels, blocks, steps, columns = weight.shape
    block, k = te.reduce_axis((0, blocks), "block"), te.reduce_axis((0, steps), "step")

    def dot(b: Expr, r: Expr, p: Expr, j: Expr) -> Expr:
        return te.sum(_within(depth, weight, b, k, x[r, b, k] * weight[p, b, k, j]), k)

    def total(r: Expr, p: Expr, j: Expr) -> Expr:
        return te.sum(dots[block, r, p, j].astype("float32") * x_scale[r, block], block)

    dots = te.compute((blocks, x.shape[0], panels, columns), dot, "dots")
    return te.compute((x.shape[0], panels, columns), total, "sums")


def quantized_product(
    depth: int,
    x: te.Tensor,
    x_scale: te.Tensor,
    weight: te.Tensor,
    weight_scale: te.Tensor,
    x_correction: te.Tensor | None = None,
) -> te.Tensor:
    """On words of int8 values: exact within each block, then scaled and summed in float32.

    Words of 64 bits take the rows in pairs. Where the weights are stored with an offset, `x_correction` takes its
    share out again.
    """
    (rows, *_), (panels, blocks, steps, columns) = x.shape, weight.shape
    block, k = te.reduce_axis((0, blocks), "block"), te.reduce_axis((0, steps), "step")
    together, parts = np.dtype(str(weight.dtype)).itemsize // 4, int(x.shape[2]) // int(steps)

    def dot(b: Expr, group: Expr, p: Expr, j: Expr) -> Expr:
        members = [tirx.min(group * together + member, rows - 1) for member in range(together)]
        xs = [x[row, b, k * parts + part] for row in members for part in range(parts)]
        words = tirx.call_intrin(weight.dtype, DOT, weight[p, b, k, j], *xs)
        return te.sum(_within(depth, weight, b, k, words), k)

    def total(r: Expr, p: Expr, j: Expr) -> Expr:
        exact = (dots[block, r // together, p, j] >> 32 * (r % together).astype(weight.dtype)).astype("int32")
        exact = exact if x_correction is None else exact + x_correction[r, block]
        return te.sum(exact.astype("float32") * weight_scale[p, block, j] * x_scale[r, block], block)

    dots = te.compute((blocks, (rows + together - 1) // together, panels, columns), dot, "dots")
    return te.compute((rows, panels, columns), total, "sums")


def _magnitude_bits(value: Expr) -> Expr:
    """As integers, magnitudes keep their order and NaN is the largest, so a maximum cannot lose a NaN."""
    return tirx.reinterpret("int32", tirx.abs(value))


def halve(x: te.Tensor) -> tuple[te.Tensor, te.Tensor]:
    """x [blocks, size] in half precision, and each block's scale: a power of two, so that any float32 is in range."""
    blocks, size = x.shape
    k, one, shift = te.reduce_axis((0, size), "k"), 127 << 23, HALF_PEAK.bit_length() - 1 << 23

    def scale_of(b: Expr) -> Expr:
        exponent = te.min(te.max(peak[b] & 255 << 23, shift + (1 << 23)), 254 << 23)  # keeps both factors normal
        return tirx.reinterpret("float32", exponent - shift)

    def rounded(b: Expr, i: Expr) -> Expr:
        inverse = tirx.reinterpret("float32", 2 * one - tirx.reinterpret("int32", scale[b]))
        return (x[b, i] * inverse).astype("float16")

    peak = te.compute((blocks,), lambda b: te.max(_magnitude_bits(x[b, k]), k), "peak")
    scale = te.compute((blocks,), scale_of, "scale")
    return te.compute(x.shape, rounded, "values"), scale


def quantize(x: te.Tensor, groups: te.Tensor, weight_offset: int) -> tuple[te.Tensor, ...]:
    """x [blocks, size] as int8 values, then each block's scale, and its correction if the weights have an offset.

    `groups` is x again, as integers that each hold one or two neighbours. The scale brings the magnitudes in each
    group to a sum of at most 127, before rounding.
    """
    blocks, size = x.shape
    group, k = te.reduce_axis((0, groups.shape[1]), "group"), te.reduce_axis((0, size), "k")

    def peak_of(b: Expr) -> Expr:
        members = (groups[b, group] >> shift for shift in range(0, 8 * np.dtype(str(groups.dtype)).itemsize, 32))
        first, *others = (tirx.abs(tirx.reinterpret("float32", member.astype("int32"))) for member in members)
        return te.max(_magnitude_bits(sum(others, first)), group)

    def rounded(b: Expr, i: Expr) -> Expr:
        return tirx.reinterpret("int32", x[b, i] * (1 / scale[b]) + ROUNDER).astype("int8")

    peak, least = te.compute((blocks,), peak_of, "peak"), tirx.const(1e-30, "float32")  # zeros must not divide by zero
    scale = te.compute((blocks,), lambda b: te.max(tirx.reinterpret("float32", peak[b]), least) * (1 / 127), "scale")
    values = te.compute(x.shape, rounded, "values")
    correction = te.compute((blocks,), lambda b: te.sum(values[b, k].astype("int32") * -weight_offset, k), "correction")
    return (values, scale, correction) if weight_offset else (values, scale)


def table_row(row: te.Tensor, scale: te.Tensor | None, bias: te.Tensor | None, block: int) -> te.Tensor:
    """One row of an embedding table, widened to float32."""

    def element(j: Expr) -> Expr:
        value = row[j].astype("float32")
        value = value if scale is None else value * scale[j // block]
        return value if bias is None else value + bias[j]

    return te.compute(row.shape, element, "y")
