"""Products with constant weights, and lookups in constant tables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import DataType, te, tirx
from tvm.ir import Expr

from tvm_rnn.ops.approximations import ROUNDER, register
from tvm_rnn.ops.base import Dim, Operator, Port, TuningKey
from tvm_rnn.ops.parameters import Weights

# dot(weight, *xs): the dot product of the int8 values in a word of weights with as many in `xs`, which may come in
# smaller parts. A word of 64 bits is multiplied by two rows' xs, and gives an int32 for each. A word may also be
# a whole vector, which gives one int32.
DOT = register("tirx.tvm_rnn_dot")

# A block of inputs is scaled to below twice this before it is rounded to half precision, which then holds values
# a million times smaller than the block's largest with all their bits.
HALF_PEAK = 64


class Grid(NamedTuple):
    """The values (q - zero) * step, for each int8 q, to which a quantised file rounds the inputs of a product.

    What is None follows from each row's range, taken to include 0. With a zero of 0, that range is symmetric.
    """

    step: float | None = None
    zero: int | None = None
    is_shared: bool = False  # the rows of a batch have one range
    is_met: bool = False  # the inputs lie on it already, so only a product of integers has any use for it


BY_RANGE = Grid(zero=0)  # the usual one for weights with one scale a row
UNROUNDED = Grid(0.0, 0, is_met=True)  # int8 weights, whose inputs must stay as they are


@dataclass(frozen=True, eq=False)
class Linear(Operator):
    """y = x @ weight.T + bias, over the last axis of x. Without a `grid`, int8 kernels choose how to round x."""

    weight: Weights  # [outputs, inputs]
    bias: Weights | None = None
    grid: Grid | None = None

    mixed = (-1,)


@dataclass(frozen=True, eq=False)
class Lookup(Operator):
    """y = table[ids] + bias, for ids that are known to be in range."""

    table: Weights
    bias: Weights | None = None

    mixed = ()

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


def widened_product(depth: int, x: te.Tensor, weight: te.Tensor, weight_scale: te.Tensor) -> te.Tensor:
    """In float32, with int8 weights that have a scale for each block."""
    panels, blocks, steps, columns = weight.shape
    block, k = te.reduce_axis((0, blocks), "block"), te.reduce_axis((0, steps), "step")

    def dot(b: Expr, r: Expr, p: Expr, j: Expr) -> Expr:
        return te.sum(_within(depth, weight, b, k, x[r, b, k] * weight[p, b, k, j].astype("float32")), k)

    def total(r: Expr, p: Expr, j: Expr) -> Expr:
        return te.sum(dots[block, r, p, j] * weight_scale[p, block, j], block)

    dots = te.compute((blocks, x.shape[0], panels, columns), dot, "dots")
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


def _dot(depth: int, x: te.Tensor, weight: te.Tensor, block: Expr, k: Expr, group: Expr, p: Expr, j: Expr) -> Expr:
    """Of one word of int8 weights. A word of 64 bits takes the rows in pairs, which `group` counts."""
    together, parts = _rows_in_word(weight), int(x.shape[2]) // int(weight.shape[2])
    members = [tirx.min(group * together + member, x.shape[0] - 1) for member in range(together)]
    xs = [x[row, block, k * parts + part] for row in members for part in range(parts)]
    return _within(depth, weight, block, k, tirx.call_intrin(_sum_type(weight), DOT, weight[p, block, k, j], *xs))


def _rows_in_word(weight: te.Tensor) -> int:
    return int(DataType(str(weight.dtype)).bits) // 32


def _sum_type(weight: te.Tensor) -> str:
    return f"int{32 * _rows_in_word(weight)}"


def _of_row(dots: Callable[[Expr], Expr], weight: te.Tensor, row: Expr, correction: Expr | None) -> Expr:
    """Where the weights are stored with an offset, the `correction` takes its share out again."""
    together = _rows_in_word(weight)
    exact = (dots(row // together) >> 32 * (row % together).astype(_sum_type(weight))).astype("int32")
    return (exact if correction is None else exact + correction).astype("float32")


def quantized_product(
    depth: int,
    x: te.Tensor,
    x_scale: te.Tensor,
    weight: te.Tensor,
    weight_scale: te.Tensor,
    x_correction: te.Tensor | None = None,
) -> te.Tensor:
    """On words of int8 values: exact within each block, then scaled and summed in float32."""
    (rows, *_), (panels, blocks, steps, columns) = x.shape, weight.shape
    block, k = te.reduce_axis((0, blocks), "block"), te.reduce_axis((0, steps), "step")
    shape = blocks, -(-int(rows) // _rows_in_word(weight)), panels, columns
    dots = te.compute(shape, lambda b, r, p, j: te.sum(_dot(depth, x, weight, b, k, r, p, j), k), "dots")

    def total(r: Expr, p: Expr, j: Expr) -> Expr:
        correction = None if x_correction is None else x_correction[r, block]
        exact = _of_row(lambda group: dots[block, group, p, j], weight, r, correction)
        return te.sum(exact * weight_scale[p, block, j] * x_scale[r, block], block)

    return te.compute((rows, panels, columns), total, "sums")


def row_scaled_product(
    depth: int,
    x: te.Tensor,
    x_scale: te.Tensor,
    weight: te.Tensor,
    weight_scale: te.Tensor,
    bias: te.Tensor,
    x_correction: te.Tensor | None = None,
) -> te.Tensor:
    """On words of int8 values: exact over the whole depth, and scaled only once.

    A second pair of scales is the real number that the inputs' integer 0 stands for, and each column's sum of weights.
    """
    (rows, *_), (panels, blocks, steps, columns) = x.shape, weight.shape
    b, k = te.reduce_axis((0, blocks), "block"), te.reduce_axis((0, steps), "step")
    shape = -(-int(rows) // _rows_in_word(weight)), panels, columns
    dots = te.compute(shape, lambda r, p, j: te.sum(_dot(depth, x, weight, b, k, r, p, j), [b, k]), "dots")

    def total(r: Expr, p: Expr, j: Expr) -> Expr:
        exact = _of_row(
            lambda group: dots[group, p, j], weight, r, None if x_correction is None else x_correction[r, 0]
        )
        start = bias[p, j] + weight_scale[p, 1, j] * x_scale[r, 1] if x_scale.shape[1] > 1 else bias[p, j]
        return start + exact * weight_scale[p, 0, j] * x_scale[r, 0]

    return te.compute((rows, panels, columns), total, "scaled")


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
    blocks = x.shape[0]
    group = te.reduce_axis((0, groups.shape[1]), "group")

    def peak_of(b: Expr) -> Expr:
        members = (groups[b, group] >> shift for shift in range(0, 8 * np.dtype(str(groups.dtype)).itemsize, 32))
        first, *others = (tirx.abs(tirx.reinterpret("float32", member.astype("int32"))) for member in members)
        return te.max(_magnitude_bits(sum(others, first)), group)

    def rounded(b: Expr, i: Expr) -> Expr:
        return tirx.reinterpret("int32", x[b, i] * (1 / scale[b]) + ROUNDER).astype("int8")

    peak, least = te.compute((blocks,), peak_of, "peak"), tirx.const(1e-30, "float32")  # zeros must not divide by zero
    scale = te.compute((blocks,), lambda b: te.max(tirx.reinterpret("float32", peak[b]), least) * (1 / 127), "scale")
    values = te.compute(x.shape, rounded, "values")
    return (values, scale, *_corrections(values, weight_offset))


def _corrections(values: te.Tensor, offset: int, is_whole: bool = False) -> list[te.Tensor]:
    """For each block, or for the whole row."""
    blocks, size = values.shape
    block, k = te.reduce_axis((0, blocks), "block"), te.reduce_axis((0, size), "k")

    def total(b: Expr) -> Expr:
        return te.sum(values[block if is_whole else b, k].astype("int32") * -offset, [block, k] if is_whole else k)

    return [te.compute((1 if is_whole else blocks,), total, "correction")] if offset else []


def extremes(x: te.Tensor, earlier: te.Tensor, grid: Grid) -> te.Tensor:
    """The bits of how far a row, or any `earlier` one, reaches above zero and below it. A NaN is the furthest."""

    def reach(name: str, bits: Callable[[Expr], Expr]) -> te.Tensor:
        k = te.reduce_axis((0, x.shape[0]), "k")
        return te.compute((1,), lambda _: te.max(bits(x[k]), k), name)

    if grid.zero == 0:
        above = below = reach("above", _magnitude_bits)
    else:
        above = reach("above", lambda value: tirx.reinterpret("int32", value))
        below = reach("below", lambda value: tirx.reinterpret("int32", value) ^ tirx.const(-(2**31), "int32"))
    return te.compute((2,), lambda n: te.max(earlier[n], tirx.Select(n < 1, above[0], below[0])), "extremes")


def _nearest(value: Expr) -> Expr:
    return tirx.reinterpret("int32", value + ROUNDER) - int(np.float32(ROUNDER).view(np.int32))


def on_grid(
    x: te.Tensor, reach: te.Tensor, grid: Grid, weight_offset: int | None, row_scales: int
) -> tuple[te.Tensor, ...]:
    """Like `quantize`, but on a given grid, for a row with these `extremes`. With no offset it gives real numbers.

    It gives so many `row_scales` as `row_scaled_product` takes, or else the one scale again for each block.
    """
    above, below = (tirx.reinterpret("float32", reach[n]) for n in range(2))
    found = te.max(above + below, tirx.const(1e-30, "float32")) / (255 if grid.zero is None else 254)
    step = te.compute((1,), lambda _: tirx.const(grid.step, "float32") if grid.step else found, "step")
    inverse = te.compute((1,), lambda _: 1 / step[0], "inverse")
    origin = te.compute((1,), lambda _: _nearest(below / step[0]) - 128, "zero")
    zero = origin[0] if grid.zero is None else tirx.const(grid.zero, "int32")

    def value(b: Expr, i: Expr) -> Expr:
        code = _nearest(x[b, i] * inverse[0]) + zero
        code = code if grid.is_met or grid[:2] == (None, 0) else te.max(te.min(code, 127), -128)
        return (code - zero).astype("float32") * step[0] if weight_offset is None else code.astype("int8")

    def scale(b: Expr) -> Expr:
        return step[0] * tirx.Select(b < 1, 1, -zero).astype("float32") if row_scales > 1 else step[0]

    values = te.compute(x.shape, value, "values")
    if weight_offset is None:
        return (values,)
    scales = te.compute((row_scales or x.shape[0],), scale, "scale")
    return values, scales, *_corrections(values, weight_offset, is_whole=bool(row_scales))


def table_row(row: te.Tensor, scale: te.Tensor | None, bias: te.Tensor | None, block: int) -> te.Tensor:
    """One row of an embedding table, widened to float32."""

    def element(j: Expr) -> Expr:
        value = row[j].astype("float32")
        value = value if scale is None else value * scale[j // block]
        return value if bias is None else value + bias[j]

    return te.compute(row.shape, element, "y")
