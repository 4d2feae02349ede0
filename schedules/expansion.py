"""Replaces library mathematics, in a lowered function, with plain vector code."""

from collections.abc import Callable
from functools import partial

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr

from tvm_rnn.ops import approximations, doubles
from tvm_rnn.ops.approximations import Keep
from tvm_rnn.schedules.backends.machine import Machine

_ROUNDINGS = {"nearbyint": approximations.nearest_by_adding, "floor": approximations.floor_by_adding}
_REWRITTEN = {*approximations.BY_NAME, *approximations.BY_TANH, *_ROUNDINGS, "if_then_else"}
Tanh = Callable[[Keep, Expr, float], tuple[Expr, Expr]]
Rule = tuple[tuple[type, ...], Callable[[Keep, Expr], Expr]]


def expand(body: tirx.Stmt, machine: Machine) -> tirx.Stmt:
    def with_intrinsic(keep: Keep, node: Expr) -> Expr:
        if not str(node.ty).startswith("float"):
            return node
        x, bound = (node.b, node.a) if isinstance(node.a, tirx.FloatImm | tirx.Broadcast) else (node.a, node.b)
        bound = bound if isinstance(bound, tirx.FloatImm) or is_constant_vector(bound) else keep(bound)
        return machine.bounded(keep(x), bound, above=isinstance(node, tirx.Min))

    tanh = machine.tanh
    rules: list[Rule] = [
        ((tirx.Mul,), partial(_with_one_division, tanh))
        if machine.divides
        else ((Call,), partial(_without_division, machine.reciprocal))
    ]
    rules += [((Call,), partial(_approximated, tanh)), ((tirx.Min, tirx.Max), with_intrinsic)]
    rules += [] if "round" in machine.instructions else [((Call,), _without_rounding)]
    found: list[Expr] = []
    tvm_ffi.structural_walk(body, [(kind, found.append) for kind in (Call, tirx.Min, tirx.Max)])
    rules = [((Call,), _in_float64), *rules] if any(map(_is_in_float64, found)) else rules
    is_plain = all(isinstance(node, Call) and _name(node) not in _REWRITTEN for node in found)  # as a long tile is
    for rule in [] if is_plain else rules:
        body = tvm_ffi.structural_map(body, (tirx.BufferStore, lambda store, rule=rule: _rewritten(store, rule)))
    return body


def is_constant_vector(node: Expr) -> bool:
    return isinstance(node, tirx.Broadcast) and isinstance(node.value, tirx.FloatImm)


def _name(call: Call) -> str:
    return str(getattr(call.op, "name", "").split(".")[-1])  # one of our own functions has none


def _is_in_float64(node: Expr) -> bool:
    return isinstance(node, Call) and _name(node) in doubles.BY_NAME and node.ty.dtype.bits == 64


def _in_float64(keep: Keep, call: Call) -> Expr:
    return doubles.BY_NAME[_name(call)](keep, *call.args) if _is_in_float64(call) else call


def _is_by_tanh(node: Expr) -> bool:
    return isinstance(node, Call) and _name(node) in approximations.BY_TANH


def _with_one_division(tanh: Tanh, keep: Keep, product: tirx.Mul) -> Expr:
    """A gate times an activation. A vector division takes as long as ten multiplications, and is not pipelined."""
    if not _is_by_tanh(product.a) or not _is_by_tanh(product.b):
        return product

    def fraction(factor: Call) -> tuple[Expr, Expr]:
        scale, offset = approximations.BY_TANH[_name(factor)]
        above, below = tanh(keep, factor.args[0], scale)
        return below * offset + above if offset else above, below

    (a, b), (c, d) = fraction(product.a), fraction(product.b)
    return a * c / (b * d)


def _without_division(reciprocal: Callable[[Keep, Expr], Expr], keep: Keep, call: Call) -> Expr:
    """Of the activations. Other divisions stay exact, and go a lane at a time."""
    if _is_by_tanh(call):
        scale, offset = approximations.BY_TANH[_name(call)]
        value = approximations.tanh_by_reciprocal(keep, call.args[0], scale, reciprocal)
        return value + offset if offset else value
    if _name(call) == "logistic":
        exponent = tirx.min(-call.args[0], approximations.like(call, 87.9))  # from here on, the result is a denormal
        return reciprocal(keep, approximations.exp(keep, exponent) + 1)
    return call


def _without_rounding(keep: Keep, call: Call) -> Expr:
    return _ROUNDINGS[_name(call)](keep, *call.args) if _name(call) in _ROUNDINGS else call


def _approximated(tanh: Tanh, keep: Keep, call: Call) -> Expr:
    if _is_by_tanh(call):
        scale, offset = approximations.BY_TANH[_name(call)]
        above, below = tanh(keep, call.args[0], scale)
        return above / below + offset if offset else above / below
    if _name(call) in approximations.BY_NAME:
        return approximations.BY_NAME[_name(call)](keep, *call.args)
    return call


class _Keeper:
    """The statements that keep the parts of a value. LLVM holds those in registers."""

    def __init__(self) -> None:
        self.statements: list[tirx.Stmt] = []

    def __call__(self, value: Expr) -> Expr:
        buffer = self.temporary(value)
        self.statements.append(tirx.BufferStore(buffer, value, [0]))
        return tirx.BufferLoad(buffer, [0])

    def temporary(self, like: Expr) -> tirx.Var:
        buffer = tirx.decl_buffer((1,), like.ty.dtype, "kept", layout=None)
        self.statements.append(tirx.AllocBuffer(buffer))
        return buffer

    def rarely(self, condition: Expr, special: Callable[[Keep], Expr], usual: Expr) -> Expr:
        buffer, inner = self.temporary(usual), _Keeper()
        is_scalar = condition.ty.dtype.lanes == 1
        in_any = condition if is_scalar else tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", condition)
        # Told that it is rare, LLVM gives the registers to the usual case.
        in_any = tirx.call_llvm_pure_intrin("bool", "llvm.expect", in_any, tirx.const(False, "bool"))
        store = tirx.BufferStore(buffer, tirx.Select(condition, special(inner), usual), [0])
        self.statements += [tirx.BufferStore(buffer, usual, [0]), tirx.IfThenElse(in_any, inner.before(store), None)]
        return tirx.BufferLoad(buffer, [0])

    def before(self, store: tirx.BufferStore) -> tirx.Stmt:
        return tirx.SeqStmt([*self.statements, store]) if self.statements else store


def _rewritten(store: tirx.BufferStore, rule: Rule) -> tirx.Stmt:
    """The store with the rule applied, after the statements that keep its parts."""
    keep = _Keeper()

    def branch(call: Call) -> Expr:
        """What a condition guards may read out of bounds, so its parts must stay under that condition."""
        if _name(call) != "if_then_else":
            return call
        condition, buffer = apply(call.args[0]), keep.temporary(call)
        arms = (_rewritten(tirx.BufferStore(buffer, arm, [0]), rule) for arm in call.args[1:])
        keep.statements.append(tirx.IfThenElse(condition, *arms))
        return tirx.BufferLoad(buffer, [0])

    def apply(value: Expr) -> Expr:
        value = tvm_ffi.structural_map(value, (Call, branch), order="pre")
        return tvm_ffi.structural_map(value, (rule[0], lambda node: rule[1](keep, node)))

    return keep.before(tirx.BufferStore(store.buffer, apply(store.value), store.indices))
