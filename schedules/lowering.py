"""Turns a scheduled tensor expression into a function of plain pointers and integers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx
from tvm.ir import Call, Expr

from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.expansion import expand

_LANES = "tvm_rnn.lanes"
_LAST_APART = "tvm_rnn.last_apart"


def schedule_of(tensors: Sequence[te.Tensor]) -> s_tir.Schedule:
    return s_tir.Schedule(te.create_prim_func(list(tensors), index_dtype_override="int64"))


def substitute(node: tvm_ffi.Object, replacements: Mapping[tirx.Var, Expr]) -> tvm_ffi.Object:
    return tvm_ffi.structural_map(node, (tirx.Var, lambda var: replacements.get(var, var)))


def nodes_in(node: Any, *kinds: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(node, [(kind, found.append) for kind in kinds])
    return found


def flattened(statement: tirx.Stmt) -> Iterator[tirx.Stmt]:
    if isinstance(statement, tirx.SeqStmt):
        for part in statement.seq:
            yield from flattened(part)
    else:
        yield statement


def between_loops(body: tirx.Stmt, rewrite: Callable[[list[tirx.Stmt]], list[tirx.Stmt]]) -> tirx.Stmt:
    """Rewrites each run of statements that has no loop among them."""
    result: list[tirx.Stmt] = []
    for are_loops, group in groupby(flattened(body), lambda statement: isinstance(statement, tirx.For)):
        if are_loops:
            result += [tirx.For(f.loop_var, f.min, f.extent, f.kind, between_loops(f.body, rewrite)) for f in group]
        else:
            result += rewrite(list(group))
    return tirx.stmt_seq(*result)


class Location(NamedTuple):
    buffer: tirx.Var
    base: Expr  # in elements, as is the offset
    offset: int


def elements(buffer: tirx.Var, position: Expr) -> tuple[Location, int]:
    """The first element of an access, and how many it has."""
    start, count = (position.base, int(position.lanes)) if isinstance(position, tirx.Ramp) else (position, 1)
    if isinstance(start, tirx.IntImm):
        return Location(buffer, tirx.const(0, start.ty.dtype), int(start)), count
    if isinstance(start, tirx.Add) and isinstance(start.b, tirx.IntImm):
        return Location(buffer, start.a, int(start.b)), count
    return Location(buffer, start, 0), count


def is_zero(node: Expr) -> bool:
    return (
        isinstance(node, tirx.Broadcast)
        and isinstance(node.value, tirx.IntImm | tirx.FloatImm)
        and not node.value.value
    )


def vectorize(schedule: s_tir.Schedule, loop: Any, lanes: int) -> None:
    """Whole vectors, then one shorter vector. A split with a remainder would be scalar throughout."""
    schedule.vectorize(loop)
    schedule.annotate(loop, _LANES, lanes)


def set_last_apart(schedule: s_tir.Schedule, loop: Any) -> None:
    """Writes a loop's last pass out after it, so that conditions on being the last are settled while building."""
    schedule.annotate(loop, _LAST_APART, 1)


@tirx.transform.prim_func_pass(opt_level=0)
def _peel(function: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    def peel(loop: tirx.For) -> tirx.Stmt:
        if _LAST_APART not in loop.annotations:
            return loop
        last = loop.extent - 1
        others = tirx.For(loop.loop_var, loop.min, last, loop.kind, loop.body)
        return tirx.stmt_seq(others, substitute(loop.body, {loop.loop_var: last}))

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, peel)))


@tirx.transform.prim_func_pass(opt_level=0)
def _split_into_vectors(function: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    def split(loop: tirx.For) -> tirx.Stmt:
        if _LANES not in loop.annotations:
            return loop

        def new_loop(count: int, kind: tirx.ForKind, body: Any) -> tirx.Stmt:
            position = tirx.Var("position", loop.loop_var.ty)
            return tirx.For(position, loop.min, tirx.const(count, position.ty.dtype), kind, body(position))

        def vector(start: Expr, lanes: int) -> tirx.Stmt:
            kind = tirx.ForKind.VECTORIZED if lanes > 1 else tirx.ForKind.SERIAL
            return new_loop(lanes, kind, lambda lane: substitute(loop.body, {loop.loop_var: start + lane}))

        lanes = int(loop.annotations[_LANES])
        whole, left = divmod(int(loop.extent), lanes)
        parts = [new_loop(whole, tirx.ForKind.SERIAL, lambda i: vector(i * lanes, lanes))] if whole else []
        parts += [vector(whole * lanes, left)] if left else []
        return tirx.stmt_seq(*parts) if parts else tirx.Evaluate(0)

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, split)))


# The part of TVM's pipeline that a CPU needs. The rest would add a packed calling convention and heap
# allocation; without it, a function's small buffers stay on the stack, where LLVM makes registers of them.
_PASSES = (
    s_tir.transform.CanonicalizeLoop(),
    s_tir.transform.LowerInitBlock(),
    s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
    s_tir.transform.ConvertBlocksToOpaque(),
    s_tir.transform.CompactBufferAllocation(),
    s_tir.transform.LowerMatchBuffer(),
    s_tir.transform.LowerOpaqueBlock(),
    tirx.transform.FlattenBuffer(),
    _peel,
    tirx.transform.ConvertSSA(),
    _split_into_vectors,
    tirx.transform.StmtSimplify(),
    tirx.transform.VectorizeLoop(),
    tirx.transform.UnrollLoop(),
    tirx.transform.ConvertSSA(),
)
_WINDOW_PASSES = (*_PASSES, tirx.transform.StmtSimplify(), tirx.transform.RemoveNoOp())  # for what unrolling settles


def lower(
    function: tirx.PrimFunc, machine: Machine, strides: Mapping[str, Sequence[int]] | None = None
) -> tirx.PrimFunc:
    """Each buffer parameter becomes a pointer that need only be aligned to its elements, and may overlap others.

    A parameter in `strides` is a window on a wider array, with these bytes between the elements of its first axes.
    """
    windows = {p: _window(p, strides[p.name]) for p in function.params if strides and p.name in strides}
    function = tirx.PrimFunc([windows.get(p, p) for p in function.params], substitute(function.body, windows))
    module = tvm.IRModule({"main": function.with_attr("s_tir", True)})
    for step in _WINDOW_PASSES if windows else _PASSES:
        module = step(module)
    function = module["main"]
    pointers = {p: tirx.Var(p.name, p.data.ty) for p in function.params if tirx.is_buffer_var(p)}

    def address(call: Call) -> Expr:
        if call.op.name != "tirx.buffer_data" or call.args[0] not in pointers:
            return call
        # TVM tells LLVM that buffers on two different parameters never overlap, which loses stores once functions
        # that share scratch are inlined. It claims nothing of an address that is computed.
        pointer = pointers[call.args[0]]
        return tirx.reinterpret(pointer.ty, tirx.handle_add_byte_offset(pointer, 0))

    body = expand(tvm_ffi.structural_map(function.body, (Call, address)), machine)
    return tirx.PrimFunc([pointers.get(p, p) for p in function.params], body)


def _window(buffer: tirx.Var, outer_bytes: Sequence[int]) -> tirx.Var:
    shape, size = [int(extent) for extent in buffer.shape], tvm.DataType(str(buffer.dtype)).itemsize
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(outer_bytes), len(shape))]
    strides = [tirx.const(stride, "int64") for stride in (*(count // size for count in outer_bytes), *dense)]
    return tirx.decl_buffer(buffer.shape, buffer.dtype, buffer.name, strides=strides, layout=None)
