"""What the schedules may ask of a processor. Each back end answers with a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.ops import approximations
from tvm_rnn.ops.approximations import Keep

if TYPE_CHECKING:
    from tvm_rnn.schedules.matmul.families import Family

SECOND_CACHE = 1 << 20  # bytes, on the larger cores


@dataclass(frozen=True)
class Machine(ABC):
    lanes: int  # float32 values in a vector register
    registers: int
    instructions: frozenset[str]  # what the microkernel families and the approximations may ask for
    in_order: bool = False
    pipeline: str = "other"  # the core whose order and width of loads it uses

    pipelines: ClassVar[Sequence[str]] = ()  # that it could use instead
    abreast: ClassVar[int] = 2  # vectors that usually go through the activations together
    orders_instructions: ClassVar[bool] = False  # whether `ordered` overlaps the work on several vectors
    multiplies_by_lane: ClassVar[bool] = False  # then a constant factor needs no register of its own
    slots_per_byte: ClassVar[float] = 0  # the multiplications that it could issue while a byte comes from memory
    slots_per_panel: ClassVar[float] = 0  # that a step of a tile spends on the pointer of each panel after its first
    divides: ClassVar[bool] = True  # whether it can divide vectors
    is_small: ClassVar[bool] = False  # whether memory, for code and for data, is scarcer than time

    @abstractmethod
    def tile_registers(self, family: "Family", rows: int, vectors: int) -> int:
        """What a tile needs, if none is to spill."""

    @abstractmethod
    def usual_prefetch(self, family: "Family", size: int, is_one_row: bool) -> int:
        """The bytes ahead to fetch, in a matrix of `size` bytes."""

    @abstractmethod
    def usual_unroll(self, family: "Family", is_one_row: bool) -> int: ...

    def bounded(self, x: Expr, bound: Expr, above: bool) -> Expr:
        """A minimum or maximum that keeps a NaN in x, which TVM's own would lose, and so would a Cortex-M's."""
        return tirx.Select(x > bound if above else x < bound, bound, x)

    def tanh(self, keep: Keep, x: Expr, scale: float) -> tuple[Expr, Expr]:
        """As a numerator and a denominator."""
        return approximations.tanh_by_horner(keep, x, scale)

    def reciprocal(self, keep: Keep, x: Expr) -> Expr:
        return 1 / x

    def lanes_for(self, width: int) -> int:
        return self.lanes

    def step_slots(self, family: "Family", arithmetic: float, loads: float, rows: int) -> float:
        """The issue slots that a tile takes for one step, with so many instructions and loads of weights.

        Two FMA pipes with a latency of four cycles need eight independent sums. Integer sums come round sooner.
        """
        return max(arithmetic, 4 if family.instruction else 8) + (loads + rows / 2) / 2 + 0.25

    def spare_registers(self, family: "Family") -> float:
        """An in-order core loads further ahead, and products that take several instructions need room between them."""
        return 2 * (self.in_order + family.cost.each_row + family.cost.each_vector)

    def prefetch(self, base: Expr, offset: int) -> tirx.Stmt:
        for_reading, into_every_cache, of_data = 0, 3, 1
        address = tirx.handle_add_byte_offset(base, offset)
        return tirx.Evaluate(
            tirx.call_llvm_intrin("void", "llvm.prefetch", address, for_reading, into_every_cache, of_data)
        )

    def ordered(self, function: tirx.PrimFunc, roles: Mapping[str, str]) -> tirx.PrimFunc:
        """With its instructions in the best order.

        `roles` says which buffers hold `factors` or `vectors`, and which the `biases` that start several sums.
        """
        return function

    def finished(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        """Any function of a library, as LLVM is to get it."""
        return function


def as_bytes(words: Expr) -> Expr:
    return tirx.reinterpret(f"int8x{words.ty.dtype.itemsize}", words)
