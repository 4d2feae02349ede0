"""One schedule for every fused formula: a nest of loops with one of them in vectors, and at most one reduction."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad

from tvm_rnn.ops.base import Dim, Operand, Shape, is_one, wide
from tvm_rnn.ops.elementwise import FUNCTIONS, converted, dtype_of, is_real
from tvm_rnn.ops.movement import flat_position
from tvm_rnn.ops.reductions import identity
from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.expansion import expand
from tvm_rnn.schedules.fused.nests import (
    Extents,
    if_at_least,
    in_blocks,
    in_runs,
    is_contiguous,
    is_tested,
    loop,
    mentions,
    merged,
    nested,
    vector,
)
from tvm_rnn.schedules.fused.transposing import folded, in_squares
from tvm_rnn.schedules.lowering import nodes_in, substitute
from tvm_rnn.schedules.routine import ceil_div, stored_type
from tvm_rnn.schedules.settings import Choices

# The most terms that a lane adds before it carries their sum. A matrix product has no registers to spare for that.
_RUN, _PRODUCT_RUN = 32, 256
_SHORT_ROW = 64  # terms


class _Reduction(NamedTuple):
    function: str
    loops: Extents
    term: Expr
    total: tirx.Var  # stands for the result in the kernel's value


class Nest:
    """A kernel under construction. It takes a pointer for each `operand`, one for its result, and then `sizes`."""

    def __init__(self, machine: Machine, choices: Choices) -> None:
        self.machine, self.choices = machine, choices
        self.sizes: list[Expr] = []
        self._size_parameters: dict[tvm_ffi.StructuralKey, tirx.Var] = {}
        self._buffers: list[tirx.Var] = []
        self._reduction: _Reduction | None = None

    def size(self, size: Dim) -> Dim:
        """A free size becomes a parameter, so that kernels for different formulas of sizes are one."""
        if isinstance(size, int):
            return size
        if (key := tvm_ffi.StructuralKey(size)) not in self._size_parameters:
            self._size_parameters[key] = tirx.Var("size", "int64")
            self.sizes.append(size)
        return self._size_parameters[key]

    def operand(self, shape: Shape, dtype: str) -> Operand:
        self._buffers.append(buffer := tirx.decl_buffer((1,), stored_type(dtype), "tensor", layout=None))
        return Operand(shape, dtype, lambda at: converted(tirx.BufferLoad(buffer, [self._flat(at, shape)]), dtype))

    def reduce(self, function: str, extents: Shape, term: Callable[[Sequence[Expr]], Expr]) -> Expr:
        """The kernel's one reduction, however often its result is used."""
        if self._reduction is None:
            position, loops = self._loops(extents)
            value = term(position)
            self._reduction = _Reduction(function, loops, value, tirx.Var("total", dtype_of(value)))
        return self._reduction.total

    def finish(self, result: Operand, whole: Shape) -> tirx.PrimFunc:
        """`result` is written to a box within a tensor of the shape `whole`."""
        position, loops = self._loops(result.shape)
        value = converted(result.at(position), stored_type(result.dtype))
        self.operand(whole, result.dtype)
        store = tirx.BufferStore(self._buffers[-1], value, [self._flat(position, whole)])
        body = self._reducing(loops, store, self._reduction) if self._reduction else self._mapping(loops, store)

        pointers = [tirx.Var("pointer", buffer.data.ty) for buffer in self._buffers]
        # At a computed address, TVM assumes no more than the alignment of an element.
        addresses = (tirx.reinterpret(p.ty, tirx.handle_add_byte_offset(p, 0)) for p in pointers)
        declarations = [tirx.DeclBuffer(b, data=address) for b, address in zip(self._buffers, addresses, strict=True)]
        function = tirx.PrimFunc([*pointers, *self._size_parameters.values()], tirx.SeqStmt([*declarations, body]))
        function = tirx.transform.VectorizeLoop()(tvm.IRModule({"main": function}))["main"]
        return function.with_body(expand(function.body, self.machine)).with_attr("tirx.noalias", True)

    def _flat(self, position: Sequence[Expr], shape: Shape) -> Expr:
        return wide(flat_position(position, [0, *map(self.size, shape[1:])][: len(shape)]))

    def _loops(self, extents: Shape) -> tuple[list[Expr], Extents]:
        position = [wide(0) if is_one(extent) else tirx.Var("i", "int64") for extent in extents]
        return position, {at: self.size(n) for at, n in zip(position, extents, strict=True) if not is_one(n)}

    def _mapping(self, loops: Extents, store: tirx.BufferStore) -> tirx.Stmt:
        loops, (store,) = merged(loops, [store])
        if not loops or is_tested(last := list(loops)[-1], store):
            return nested(loops, store)

        def in_rows() -> tirx.Stmt:
            others = {at: extent for at, extent in loops.items() if not at.same_as(last)}
            is_long = self.machine.is_small and nodes_in(store.value, Call)  # an approximation takes much code
            most = self._most("vectors", 1 if is_long else 2, loops[last])
            return nested(others, self._in_vectors(loops[last], most, partial(_lanes, store, last)))

        if self.machine.is_small:  # it can load each lane by itself, in less code than would turn a square
            return in_rows()
        return in_squares(loops, store, self.machine, self.choices, in_rows) or in_rows()

    def _most(self, name: str, default: int, extent: Dim) -> int:
        is_long = not isinstance(extent, int) or extent > self.machine.lanes
        return self.choices.pick(name, default, (1, 2, 4)) if is_long else default

    def _reducing(self, loops: Extents, store: tirx.BufferStore, reduction: _Reduction) -> tirx.Stmt:
        loops, (store, term) = merged(loops, [store, reduction.term])
        inner, (term,) = merged(reduction.loops, [term])
        reduction = reduction._replace(loops=inner, term=term)
        across = [at for at in loops if is_contiguous(at, term)]
        along = [at for at, n in inner.items() if is_contiguous(at, term) and not (isinstance(n, int) and n < 4)]
        last = list(loops)[-1:]
        if along and not (last and across and across[-1].same_as(last[0])):
            return self._rows_abreast(loops, along[-1], store, reduction) or nested(
                loops, self._lanes_along(along[-1], store, reduction)
            )
        candidates = [at for at in across or last if not is_tested(at, term)]
        at = candidates[-1] if candidates else tirx.Var("none", "int64")
        extent = loops.pop(at, 1)
        most = self._most("vectors", 2 if self.machine.is_small else 4, extent)

        def together(row: tirx.Var, rows: int, start: Expr) -> tirx.Stmt:
            copies = [substitute([store, term], {row: start + number}) for number in range(rows)]
            parts = [(own, reduction._replace(term=its)) for own, its in copies]
            return self._in_vectors(extent, most, partial(_lanes_across, at, parts, run))

        # In a matrix product, several rows share each vector that is loaded, and hide each other's latency.
        shared = [load for load in nodes_in(term, TensorLoad) if mentions(load, at)]
        row = next((other for other in reversed(loops) if any(not mentions(load, other) for load in shared)), None)
        run = _RUN if row is None else _PRODUCT_RUN
        if row is None:
            return nested(loops, together(tirx.Var("none", "int64"), 1, wide(0)))
        height, rows = loops.pop(row), self.choices.pick("rows", self.machine.registers // 8, (1, 2, 4, 6))
        rows = max(min(rows, height), 1) if isinstance(height, int) else rows
        whole = in_blocks(height, rows, partial(together, row, rows))
        return nested(loops, if_at_least([height], rows, whole, lambda: loop(height, partial(together, row, 1))))

    def _in_vectors(self, extent: Dim, most: int, body: Callable[[Expr, int], tirx.Stmt]) -> tirx.Stmt:
        """Takes up to `most` registers at a time."""
        lanes = self.machine.lanes
        if isinstance(extent, int):
            if extent <= lanes:
                return body(wide(0), extent) if extent else tirx.Evaluate(0)
            sizes = range(min(most, extent // lanes) * lanes, 0, -lanes)
            lanes = min(sizes, key=lambda size: ceil_div(extent, size) * (size + lanes))
            if self.machine.is_small and not extent % lanes:  # LLVM would test there for an overlap that never comes
                return loop(extent // lanes, lambda number: body(number * lanes, lanes))
        whole = in_blocks(extent, lanes, lambda start: body(start, lanes))
        return if_at_least([extent], lanes, whole, lambda: loop(extent, lambda start: body(start, 1)))

    def _lanes_along(self, at: tirx.Var, store: tirx.BufferStore, reduction: _Reduction) -> tirx.Stmt:
        """The lanes' shares of one result are combined by halves."""
        statements, totals, lanes = self._shares(at, reduction)
        halves = [totals.fold(lanes >> level) for level in range(1, lanes.bit_length())]
        return tirx.SeqStmt([*statements, *halves, substitute(store, {reduction.total: totals.at(wide(0))})])

    def _rows_abreast(
        self, loops: Extents, at: tirx.Var, store: tirx.BufferStore, reduction: _Reduction
    ) -> tirx.Stmt | None:
        """The same sums for many short rows, where combining the lanes is most of the work. Several rows share it."""
        outer, count, dtype = dict(loops), math.prod(reduction.loops.values()), dtype_of(reduction.total)
        row, height = outer.popitem() if outer else (at, 1)
        is_short = isinstance(count, int) and count <= _SHORT_ROW
        if not is_short or not isinstance(height, int) or dtype != "float32" or is_tested(row, store):
            return None
        statements, totals, lanes = self._shares(at, reduction)
        width = min(lanes, self.machine.lanes)
        if height < (rows := min(width, 8)):
            return None
        shares = tirx.decl_buffer((rows * width,), dtype, "shares", layout=None)
        statements += [totals.fold(width)] * (lanes > width)

        def one(start: Expr, number: Expr) -> tirx.Stmt:
            kept = vector(width, lambda lane: tirx.BufferStore(shares, totals.at(lane), [number * width + lane]))
            return substitute(tirx.SeqStmt([*statements, kept]), {row: start + number})

        def several(start: Expr) -> tirx.Stmt:
            folds = folded(shares, rows, width, FUNCTIONS[reduction.function].expression)
            results = vector(rows, lambda lane: substitute(store, {row: start + lane, reduction.total: shares[lane]}))
            return tirx.SeqStmt([tirx.AllocBuffer(shares), loop(rows, partial(one, start)), *folds, results])

        return nested(outer, in_blocks(height, rows, several))

    def _shares(self, at: tirx.Var, reduction: _Reduction) -> tuple[list[tirx.Stmt], "_Totals", int]:
        """Gives each of so many lanes a share of one result's terms."""
        others = dict(reduction.loops)
        extent = others.pop(at)
        lanes = 2 * self.machine.lanes
        lanes = min(lanes, 1 << extent.bit_length() - 1) if isinstance(extent, int) else lanes // 2
        step, done = tirx.Var("step", "int64"), extent // lanes * lanes
        steps = {**others, step: extent // lanes}
        totals = _Totals(reduction, lanes, _drifts(reduction, steps, _RUN))
        terms = [in_runs(steps, _RUN, totals.add(at, step * lanes, lanes), totals.carry())]
        if not isinstance(extent, int):
            rest = totals.add(at, done + step, 1)
            terms.append(in_runs({**others, step: extent - done}, _RUN, rest, totals.carry() if others else []))
        elif extent > done:
            terms.append(in_runs(others, _RUN, totals.add(at, wide(done), extent - done), totals.carry()))
        return [*totals.start(), *terms, *totals.settle()], totals, lanes


def _drifts(reduction: _Reduction, loops: Extents, run: int) -> bool:
    """Whether it is a sum of real numbers that may have more terms than one run."""
    count = math.prod(loops.values())
    is_sum = reduction.function == "add" and is_real(dtype_of(reduction.total))
    return is_sum and (not isinstance(count, int) or count > run)


class _Totals:
    """A reduction's vector of running results, which LLVM keeps in registers.

    A sum that would drift goes in short runs. Each is carried into a second vector, and what that rounds off
    starts the next run, as in Kahan's summation.
    """

    def __init__(self, reduction: _Reduction, lanes: int, carries: bool) -> None:
        self._reduction, self._lanes, self._dtype = reduction, lanes, dtype_of(reduction.total)
        self._carries = carries
        self._buffer, self._carried, self._earlier = (
            tirx.decl_buffer((lanes,), self._dtype, name, layout=None) for name in ("totals", "carried", "earlier")
        )

    def at(self, lane: Expr) -> Expr:
        return tirx.BufferLoad(self._buffer, [lane])

    def start(self) -> list[tirx.Stmt]:
        nothing = tirx.const(identity(self._reduction.function, self._dtype), self._dtype)
        buffers = [self._buffer, *[self._carried, self._earlier] * self._carries]
        return [*map(tirx.AllocBuffer, buffers), *(self._set(buffer, lambda _: nothing) for buffer in buffers)]

    def carry(self) -> list[tirx.Stmt]:
        def rounded_off(lane: Expr) -> Expr:
            lost = self.at(lane) - (self._carried[lane] - self._earlier[lane])
            is_finite = tirx.abs(self._carried[lane]) < tirx.const(math.inf, self._dtype)
            return tirx.Select(is_finite, lost, tirx.const(0, self._dtype))

        if not self._carries:
            return []
        return [
            self._set(self._earlier, lambda lane: self._carried[lane]),
            self._set(self._carried, lambda lane: self._earlier[lane] + self.at(lane)),
            self._set(self._buffer, rounded_off),
        ]

    def settle(self) -> list[tirx.Stmt]:
        """After the last run."""
        return [self._set(self._buffer, lambda lane: self._carried[lane] + self.at(lane))] if self._carries else []

    def _set(self, buffer: tirx.Var, value: Callable[[Expr], Expr]) -> tirx.Stmt:
        return vector(self._lanes, lambda lane: tirx.BufferStore(buffer, value(lane), [lane]))

    def add(self, at: tirx.Var, start: Expr, lanes: int) -> tirx.Stmt:
        return vector(lanes, lambda lane: self._combine(lane, substitute(self._reduction.term, {at: start + lane})))

    def finish(self, store: tirx.Stmt, at: tirx.Var, start: Expr) -> tirx.Stmt:
        total = self._reduction.total
        return vector(self._lanes, lambda lane: substitute(store, {at: start + lane, total: self.at(lane)}))

    def fold(self, half: int) -> tirx.Stmt:
        return vector(half, lambda lane: self._combine(lane, self.at(lane + half)))

    def _combine(self, lane: Expr, term: Expr) -> tirx.Stmt:
        total = FUNCTIONS[self._reduction.function].expression(self.at(lane), term)
        return tirx.BufferStore(self._buffer, total, [lane])


def _lanes_across(
    at: tirx.Var, parts: Sequence[tuple[tirx.Stmt, _Reduction]], run: int, start: Expr, lanes: int
) -> tirx.Stmt:
    """Each lane has a result of its own, in each of several reductions over the same loops."""
    starts, terms, carries, results = [], [], [], []
    for store, reduction in parts:
        totals = _Totals(reduction, lanes, _drifts(reduction, reduction.loops, run))
        starts += totals.start()
        terms.append(totals.add(at, start, lanes))
        carries += totals.carry()
        results += [*totals.settle(), totals.finish(store, at, start)]
    return tirx.SeqStmt([*starts, in_runs(parts[0][1].loops, run, tirx.stmt_seq(*terms), carries), *results])


def _lanes(store: tirx.Stmt, at: tirx.Var, start: Expr, lanes: int) -> tirx.Stmt:
    return vector(lanes, lambda lane: substitute(store, {at: start + lane}))
