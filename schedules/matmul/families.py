"""The microkernel families: every way in which a matrix product can multiply, in order of preference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tvm import DataType, te
from tvm.ir import Expr

from tvm_rnn.ops import linear
from tvm_rnn.schedules.backends import armv7, neon, x86
from tvm_rnn.schedules.backends.arm.instructions import halves_apart
from tvm_rnn.schedules.backends.cortex_m import helium, scalar
from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.routine import round_up
from tvm_rnn.schedules.weights.formats import FP16, FP32, INT8, Format

_TINY_IN_FLASH = 256  # weights. Converting their inputs would take more code than float32 takes bytes.


class StepCounts(NamedTuple):
    """The vector instructions of one step."""

    each_sum: float = 1  # for each vector of float32 sums
    each_row: float = 0
    each_vector: float = 0  # of weights


@dataclass(frozen=True)
class Family:
    """One step multiplies an `x` of a row by a `weight` of each column. Both may be words of several values."""

    name: str
    format: Format  # of the stored weights
    needs: str | None  # among the machine's instructions
    x: str
    weight: str
    plain_loop: Callable[..., te.Tensor]  # what a tile must equal, as a function of its depth and operands by name
    tiny: int = 1024  # so few weights stay in the first cache, and are faster as float32
    # Inputs that are not float32 are converted in blocks, each with a scale and its own registers of partial sums.
    convert: Callable[..., tuple[te.Tensor, ...]] | None = None
    instruction: Callable[..., Expr] | None = None  # for the plain loop's DOT. LLVM finds the others.
    # The same for any two int8 values, where `instruction` adds two products in 16 bits.
    exact: Callable[..., Expr] | None = None
    gather: Callable[..., Expr] | None = None  # makes a step's `x` of the inputs that a pruned matrix keeps
    packing: Callable[[np.ndarray], np.ndarray] | None = None  # rearranges a step's weights for the instruction
    weight_offset: int = 0
    bounded_together: int = 1  # neighbouring inputs whose magnitudes must sum to at most 128
    columns: int = 1  # that one register of partial sums holds, in vectors of float32
    rows: int = 1  # that one instruction multiplies
    partial_registers: float = 0  # for each vector of float32 sums
    row_scales: int = 0  # that each column has, where its blocks have none
    is_shareable: bool = True  # whether the families of the architecture's other cores can read its weights
    cost: StepCounts = StepCounts()  # noqa: RUF009

    @property
    def weight_bytes(self) -> int:
        """Of one column's step."""
        return int(DataType(self.weight).itemsize)

    @property
    def sums_across(self) -> bool:
        """Whether a step is a whole vector of one column, so that each sum is a scalar."""
        return bool(DataType(self.weight).lanes > 1)

    def words(self, values: np.ndarray) -> np.ndarray:
        """Stored weights, with a last axis for the words of each step."""
        element, _, lanes = self.weight.partition("x")
        return values.view(element).reshape(
            *values.shape[:-1], values.shape[-1] // self.values_per_step, int(lanes or 1)
        )

    @property
    def values_per_step(self) -> int:
        return self.weight_bytes if self.instruction else 1

    @property
    def has_blocks(self) -> bool:
        return (bool(self.convert) or self.format.has_scales) and not self.row_scales

    @property
    def x_bytes(self) -> int:
        """Of one step."""
        return self.weight_bytes if self.instruction else np.dtype(self.x).itemsize

    def sum_registers(self, rows: int, vectors: int) -> int:
        sums = round_up(rows, self.rows) * vectors
        return sums + int(sums * self.partial_registers)


FLOAT32 = Family("float32", FP32, None, "float32", "float32", linear.float_product)
_FP16 = replace(FLOAT32, format=FP16, weight="float16")
_INT8 = Family("", INT8, None, "int32", "int32", linear.quantized_product, convert=linear.quantize, partial_registers=1)
_HALF = replace(
    _FP16,
    x="float16",
    plain_loop=linear.half_product,
    convert=linear.halve,
    columns=2,
    partial_registers=0.5,
    cost=StepCounts(each_sum=0.5),
)
_UNSIGNED = replace(_INT8, packing=x86.unsigned, weight_offset=x86.UNSIGNED_OFFSET)

_WIDENING = replace(_INT8, x="int16", packing=halves_apart, cost=StepCounts(each_sum=3, each_row=2))


def _in_16_bits(family: Family, instruction: Callable[..., Expr], needs: str, **changes: Any) -> Family:
    exact = partial(instruction, apart=True)
    return replace(family, name=instruction.__name__, needs=needs, instruction=instruction, exact=exact, **changes)


FAMILIES = (
    replace(FLOAT32, name="vmla", needs="neon32"),
    replace(FLOAT32, name="vfma", needs="helium"),
    FLOAT32,
    replace(_HALF, name="half", needs="fullfp16"),
    replace(_HALF, name="vfma.f16", needs="helium"),
    replace(_FP16, name="fcvtl", needs="neon", tiny=4096, cost=StepCounts(each_vector=1)),
    # LLVM would take a register of halves apart there, but not one of integers.
    replace(_FP16, name="vcvt", needs="neon32", weight="int16", tiny=4096, cost=StepCounts(each_vector=1)),
    replace(_FP16, name="vcvtb", needs="dsp", cost=StepCounts(each_vector=1)),
    replace(_FP16, name="vcvtph2ps"),
    replace(
        _INT8,
        name="smmla",
        needs="i8mm",
        x="int64",
        weight="int64",
        instruction=neon.smmla,
        rows=2,
        is_shareable=False,
        cost=StepCounts(each_row=0.5),
    ),
    replace(_INT8, name="sdot", needs="dotprod", instruction=neon.sdot),
    _in_16_bits(_WIDENING, neon.smlal, "neon", is_shareable=False),
    _in_16_bits(_INT8, neon.smull, "neon", cost=StepCounts(each_sum=4, each_row=1)),
    _in_16_bits(_WIDENING, armv7.vmlal, "neon32"),
    replace(
        _INT8,
        name="vmladava",
        needs="helium",
        x="int32x4",
        weight="int32x4",
        instruction=helium.vmladava,
        gather=helium.gather,
        cost=StepCounts(each_sum=4, each_vector=3),
    ),
    replace(_INT8, name="smlad", needs="dsp", instruction=scalar.smlad, cost=StepCounts(2, 1, 2)),
    replace(_UNSIGNED, name="vpdpbusd", needs="vnni", instruction=x86.vpdpbusd),
    _in_16_bits(_UNSIGNED, x86.vpmaddubsw, "avx2", bounded_together=2),
    replace(_INT8, name="shifts", instruction=x86.plain_dot),
)
# For int8 weights whose inputs must not be rounded.
WIDENED = Family(
    "widened",
    INT8,
    None,
    "float32",
    "int8",
    linear.widened_product,
    tiny=4096,
    partial_registers=1,
    cost=StepCounts(each_vector=3),
)


def _best(machine: Machine, format: Format, rows: int, is_shared: bool, grid: linear.Grid | None) -> Family:
    def suits(family: Family) -> bool:
        is_offered = family.needs is None or family.needs in machine.instructions
        # A row is converted only once, so it cannot be both rounded to a grid and halved.
        may_halve = format.sums_fit_half and (not grid or grid.is_met)
        is_able = (family.convert is not linear.halve or may_halve) and family.rows <= max(rows, 1)
        return family.format == format.plain and is_offered and is_able and (family.is_shareable or not is_shared)

    return next(filter(suits, FAMILIES))


def choose_family(
    machine: Machine,
    format: Format,
    size: int,
    rows: int,
    sharing: Sequence[Machine] = (),
    grid: linear.Grid | None = None,
) -> Family:
    """For `size` weights and usually `rows` rows. A tiny matrix is rounded to its format, but held in float32."""
    best = _best(machine, format, rows, bool(sharing), grid)
    has_free_zero = bool(grid and grid.zero is None)  # which only `row_scaled_product` takes off
    if format.has_scales and (grid == linear.UNROUNDED or (has_free_zero and not format.has_row_scales)):
        best = WIDENED
    elif grid and best.exact and (best.bounded_together > 1 or format.has_lowest):
        best = replace(best, instruction=best.exact)  # a file's grid leaves its inputs no bit to spare
    # Inputs that must give up a bit, as for vpmaddubsw, need their blocks.
    is_bounded = any(_best(other, format, rows, True, grid).bounded_together > 1 for other in (machine, *sharing))
    if format.has_row_scales and best.instruction and (grid or not is_bounded):
        scales = {"row_scales": 1 + has_free_zero, "format": replace(INT8, has_row_scales=True)}
        best = replace(best, plain_loop=linear.row_scaled_product, partial_registers=0, **scales)  # type: ignore[arg-type]
    tiny = _TINY_IN_FLASH if machine.is_small else best.tiny
    return choose_family(machine, FP32, size, rows) if best.format != FP32 and size <= tiny else best
