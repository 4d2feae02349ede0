"""One schedule for every fused formula: a nest of loops with one of them in vectors, and at most one reduction."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad

from tvm_rnn.ops.base import Dim, Operand, Shape, is_one, wide
from tvm_rnn.ops.elementwise import FUNCTIONS, converted, dtype_of
from tvm_rnn.ops.movement import flat_position
from tvm_rnn.ops.reductions import identity
from tvm_rnn.schedules.expansion import expand
from tvm_rnn.schedules.lowering import nodes_in, substitute
from tvm_rnn.schedules.routine import ceil_div, round_up, stored_type
from tvm_rnn.schedules.settings import Machine

Extents = dict[tirx.Var, Dim]  # of loops, the outermost first


class _Reduction(NamedTuple):
    function: str
    loops: Extents
    term: Expr
    total: tirx.Var  # stands for the result in the kernel's value


class Nest:
    """A kernel under construction. It takes a pointer for each `operand`, one for its result, and then `sizes`."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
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
        loops, (store,) = _merged(loops, [store])
        if not loops or _is_tested(last := list(loops)[-1], store):
            return _nested(loops, store)
        extent = loops.pop(last)
        return _nested(loops, self._in_vectors(extent, 2, partial(_lanes, store, last)))

    def _reducing(self, loops: Extents, store: tirx.BufferStore, reduction: _Reduction) -> tirx.Stmt:
        loops, (store, term) = _merged(loops, [store, reduction.term])
        inner, (term,) = _merged(reduction.loops, [term])
        reduction = reduction._replace(loops=inner, term=term)
        across = [at for at in loops if _is_contiguous(at, term)]
        along = [at for at, n in inner.items() if _is_contiguous(at, term) and not (isinstance(n, int) and n < 4)]
        last = list(loops)[-1:]
        if along and not (last and across and across[-1].same_as(last[0])):
            return _nested(loops, self._lanes_along(along[-1], store, reduction))
        candidates = [at for at in across or last if not _is_tested(at, term)]
        at = candidates[-1] if candidates else tirx.Var("none", "int64")
        extent = loops.pop(at, 1)
        return _nested(loops, self._in_vectors(extent, 4, partial(_lanes_across, at, store, reduction)))

    def _in_vectors(self, extent: Dim, most: int, vector: Callable[[Expr, int], tirx.Stmt]) -> tirx.Stmt:
        """Takes up to `most` registers at a time. The last vector overlaps the one before, so no width needs a tail."""
        lanes = self.machine.lanes
        if isinstance(extent, int):
            if extent <= most * lanes:
                return vector(wide(0), extent) if extent else tirx.Evaluate(0)
            lanes = round_up(ceil_div(extent, ceil_div(extent, most * lanes)), lanes)
        whole = _loop(ceil_div(extent, lanes), lambda i: vector(tirx.min(i * lanes, wide(extent - lanes)), lanes))
        if isinstance(extent, int):
            return whole
        return tirx.IfThenElse(extent >= lanes, whole, _loop(extent, lambda i: vector(i, 1)))

    def _lanes_along(self, at: tirx.Var, store: tirx.BufferStore, reduction: _Reduction) -> tirx.Stmt:
        """Each lane has a share of one result's terms. The lanes are then combined by halves."""
        others = dict(reduction.loops)
        extent = others.pop(at)
        lanes = 2 * self.machine.lanes
        lanes = min(lanes, 1 << extent.bit_length() - 1) if isinstance(extent, int) else lanes // 2
        totals = _Totals(reduction, lanes)
        done = extent // lanes * lanes
        whole = _loop(extent // lanes, lambda i: totals.add(at, i * lanes, lanes))
        if isinstance(extent, int):
            rest = totals.add(at, wide(done), extent - done)
        else:
            rest = _loop(extent - done, lambda i: totals.add(at, done + i, 1))
        halves = [totals.fold(lanes >> step) for step in range(1, lanes.bit_length())]
        result = substitute(store, {reduction.total: totals.at(wide(0))})
        return tirx.SeqStmt([*totals.start(), _nested(others, tirx.SeqStmt([whole, rest])), *halves, result])


class _Totals:
    """A reduction's vector of running results, which LLVM keeps in registers."""

    def __init__(self, reduction: _Reduction, lanes: int) -> None:
        self._reduction, self._lanes, self._dtype = reduction, lanes, dtype_of(reduction.total)
        self._buffer = tirx.decl_buffer((lanes,), self._dtype, "totals", layout=None)

    def at(self, lane: Expr) -> Expr:
        return tirx.BufferLoad(self._buffer, [lane])

    def start(self) -> list[tirx.Stmt]:
        nothing = tirx.const(identity(self._reduction.function, self._dtype), self._dtype)
        cleared = _vector(self._lanes, lambda lane: tirx.BufferStore(self._buffer, nothing, [lane]))
        return [tirx.AllocBuffer(self._buffer), cleared]

    def add(self, at: tirx.Var, start: Expr, lanes: int) -> tirx.Stmt:
        return _vector(lanes, lambda lane: self._combine(lane, substitute(self._reduction.term, {at: start + lane})))

    def fold(self, half: int) -> tirx.Stmt:
        return _vector(half, lambda lane: self._combine(lane, self.at(lane + half)))

    def _combine(self, lane: Expr, term: Expr) -> tirx.Stmt:
        total = FUNCTIONS[self._reduction.function].expression(self.at(lane), term)
        return tirx.BufferStore(self._buffer, total, [lane])


def _lanes_across(at: tirx.Var, store: tirx.Stmt, reduction: _Reduction, start: Expr, lanes: int) -> tirx.Stmt:
    """Each lane has a result of its own."""
    totals = _Totals(reduction, lanes)
    results = _vector(lanes, lambda lane: substitute(store, {at: start + lane, reduction.total: totals.at(lane)}))
    return tirx.SeqStmt([*totals.start(), _nested(reduction.loops, totals.add(at, start, lanes)), results])


def _lanes(store: tirx.Stmt, at: tirx.Var, start: Expr, lanes: int) -> tirx.Stmt:
    return _vector(lanes, lambda lane: substitute(store, {at: start + lane}))


def _loop(count: Dim, body: Callable[[Expr], tirx.Stmt], kind: tirx.ForKind = tirx.ForKind.SERIAL) -> tirx.Stmt:
    if isinstance(count, int) and count <= 1:
        return body(wide(0)) if count else tirx.Evaluate(0)
    at = tirx.Var("i", "int64")
    return tirx.For(at, wide(0), wide(count), kind, body(at))


def _vector(lanes: int, body: Callable[[Expr], tirx.Stmt]) -> tirx.Stmt:
    return _loop(lanes, body, tirx.ForKind.VECTORIZED)


def _nested(loops: Extents, body: tirx.Stmt) -> tirx.Stmt:
    for at, extent in reversed(loops.items()):
        body = _loop(extent, lambda own, at=at, inner=body: substitute(inner, {at: own}))  # type: ignore[misc]
    return body


def _mentions(node: tvm_ffi.Object, at: tirx.Var) -> bool:
    return any(at.same_as(other) for other in nodes_in(node, tirx.Var))


def _is_tested(at: tirx.Var, node: tvm_ffi.Object) -> bool:
    """A branch on a loop keeps it scalar."""
    return any(call.op.name.endswith("if_then_else") and _mentions(call.args[0], at) for call in nodes_in(node, Call))


def _strides(at: tirx.Var, nodes: Sequence[tvm_ffi.Object]) -> list[Expr] | None:
    """How far each load and store moves when a loop moves by one, if that is all that the loop does."""
    accesses = nodes_in(list(nodes), TensorLoad, tirx.BufferStore)
    equations = [tvm.sym.detect_linear_equation(access.indices[0], [at]) for access in accesses]
    values = [node.value if isinstance(node, tirx.BufferStore) else node for node in nodes]
    apart = tvm_ffi.structural_map(values, (TensorLoad, lambda load: tirx.Var("loaded", dtype_of(load))), order="pre")
    return [linear[0] for linear in equations] if all(equations) and not _mentions(apart, at) else None


def _is_contiguous(at: tirx.Var, term: Expr) -> bool:
    strides = _strides(at, [term])
    return strides is not None and all(isinstance(step, tirx.IntImm) and int(step) in (0, 1) for step in strides)


def _merged(loops: Extents, nodes: list[tvm_ffi.Object]) -> tuple[Extents, list[tvm_ffi.Object]]:
    """Makes one loop of neighbours that walk memory as one."""
    analyzer, kept, dropped = tvm.sym.Analyzer(), dict[tirx.Var, Dim](), {}
    outer: tirx.Var = None
    outer_strides: list[Expr] | None = None
    for at, extent in loops.items():
        strides = _strides(at, nodes)
        pairs = zip(outer_strides or [], strides or [], strict=False)
        if outer_strides and strides and all(analyzer.can_prove_equal(a, b * extent) for a, b in pairs):
            dropped[outer], extent = wide(0), kept.pop(outer) * extent
        kept[at], outer, outer_strides = extent, at, strides
    return kept, [substitute(node, dropped) for node in nodes]
