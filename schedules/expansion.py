"""Replaces library mathematics and marked operations, in a lowered function, with plain vector code."""

from collections.abc import Callable

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr

from tvm_rnn.errors import Error
from tvm_rnn.ops import approximations
from tvm_rnn.ops.approximations import Keep
from tvm_rnn.ops.linear import DOT4
from tvm_rnn.schedules import intrinsics
from tvm_rnn.schedules.settings import Machine

_LIBM = {
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan2",
    "atanh",
    "cosh",
    "exp2",
    "exp10",
    "fmod",
    "hypot",
    "log2",
    "log10",
    "log1p",
    "sinh",
    "tan",
}
Rule = tuple[tuple[type, ...], Callable[[Keep, Expr], Expr]]


def expand(body: tirx.Stmt, machine: Machine) -> tirx.Stmt:
    def with_intrinsic(keep: Keep, node: Expr) -> Expr:
        if isinstance(node, tirx.Add):
            is_dot = isinstance(node.b, Call) and node.b.op.name == DOT4
            return intrinsics.dot4(machine, node.a, *node.b.args) if is_dot else node
        if not str(node.ty).startswith("float"):
            return node
        x, bound = (node.b, node.a) if isinstance(node.a, tirx.FloatImm | tirx.Broadcast) else (node.a, node.b)
        return intrinsics.bounded(machine, keep(x), keep(bound), above=isinstance(node, tirx.Min))

    for rule in ((Call,), _approximated), ((tirx.Add, tirx.Min, tirx.Max), with_intrinsic):
        body = tvm_ffi.structural_map(body, (tirx.BufferStore, lambda store, rule=rule: _rewritten(store, rule)))
    tvm_ffi.structural_walk(body, (Call, _refuse_libm))
    return body


def _name(call: Call) -> str:
    return str(call.op.name.split(".")[-1])


def _approximated(keep: Keep, call: Call) -> Expr:
    if _name(call) in approximations.BY_NAME and str(call.ty).startswith("float32"):
        return approximations.BY_NAME[_name(call)](keep, *call.args)
    return call


def _refuse_libm(call: Call) -> None:
    if _name(call) in approximations.BY_NAME or _name(call) in _LIBM:
        raise Error(f"unsupported function: {_name(call)} of {str(call.ty).split('x')[0]} values")


def _rewritten(store: tirx.BufferStore, rule: Rule) -> tirx.Stmt:
    """The store with the rule applied, after the statements that keep its parts. LLVM holds those in registers."""
    statements: list[tirx.Stmt] = []

    def temporary(like: Expr) -> tirx.Var:
        statements.append(tirx.AllocBuffer(buffer := tirx.decl_buffer((1,), like.ty.dtype, "kept", layout=None)))
        return buffer

    def keep(value: Expr) -> Expr:
        buffer = temporary(value)
        statements.append(tirx.BufferStore(buffer, value, [0]))
        return tirx.BufferLoad(buffer, [0])

    def branch(call: Call) -> Expr:
        """What a condition guards may read out of bounds, so its parts must stay under that condition."""
        if _name(call) != "if_then_else":
            return call
        condition, buffer = apply(call.args[0]), temporary(call)
        arms = (_rewritten(tirx.BufferStore(buffer, arm, [0]), rule) for arm in call.args[1:])
        statements.append(tirx.IfThenElse(condition, *arms))
        return tirx.BufferLoad(buffer, [0])

    def apply(value: Expr) -> Expr:
        value = tvm_ffi.structural_map(value, (Call, branch), order="pre")
        return tvm_ffi.structural_map(value, (rule[0], lambda node: rule[1](keep, node)))

    value = apply(store.value)
    result = tirx.BufferStore(store.buffer, value, store.indices)
    return tirx.SeqStmt([*statements, result]) if statements else result
