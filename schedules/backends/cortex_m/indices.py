"""Counts in 32 bits. With 64, each takes two registers, a division is a call, and no loop is a low-overhead one."""

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, GlobalVar, PrimType

from tvm_rnn.schedules.lowering import nodes_in, substitute

_ARITHMETIC = tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.Min, tirx.Max
_COMPARISONS = tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE


def in_32_bits(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Every loop's counter fits. So do a `Routine`'s integers, and what it makes of them, as they index memory.

    A value that is read from memory may be of any size, and so may a formula's sizes and its arithmetic.
    """
    is_routine, is_exported = isinstance(function.ret_type, PrimType), "global_symbol" in function.attrs
    integers = [parameter for parameter in function.params if _is_wide(parameter) and (is_routine or not is_exported)]
    counters = [loop.loop_var for loop in nodes_in(function.body, tirx.For) if _is_wide(loop.loop_var)]
    short = {wide: tirx.Var(wide.name, "int32") for wide in (*integers, *counters)}

    def narrowed(value: Expr) -> Expr | None:
        """None if it may not fit."""
        if not is_routine or not isinstance(value, (*_ARITHMETIC, *_COMPARISONS, tirx.Select)):
            is_small = isinstance(value, tirx.IntImm) and _is_wide(value) and abs(value.value) < 2**31
            return tirx.const(value.value, "int32") if is_small else short.get(value)
        *conditions, a, b = _operands(value)
        if (a := narrowed(a)) is None or (b := narrowed(b)) is None:
            return None
        return type(value)(*map(rewritten, conditions), a, b)

    def operation(node: Expr) -> Expr:
        result = narrowed(node)
        return node if result is None else result if isinstance(node, _COMPARISONS) else tirx.Cast("int64", result)

    def rewritten(node: tvm_ffi.Object) -> tvm_ffi.Object:
        return tvm_ffi.structural_map(node, ((*_ARITHMETIC, *_COMPARISONS, tirx.Select), operation), order="pre")

    def as_index(value: Expr) -> Expr:
        return value.astype("int32") if (result := narrowed(value)) is None else result

    def widening(wide: tirx.Var) -> tirx.Stmt:
        """LLVM drops it, unless some use is still wide."""
        return tirx.Bind(wide, tirx.Cast("int64", short[wide]))

    def loop(node: tirx.For) -> tirx.Stmt:
        if node.loop_var not in short:
            return node
        wide = tirx.Var(node.loop_var.name, "int64")  # several loops may share a counter, but not a binding
        short[wide] = short[node.loop_var]
        body = tirx.stmt_seq(widening(wide), substitute(node.body, {node.loop_var: wide}))
        return tirx.For(short[wide], as_index(node.min), as_index(node.extent), node.kind, body)

    def binding(node: tirx.Bind) -> tirx.Stmt:
        if node.var not in short:
            return node
        return tirx.stmt_seq(tirx.Bind(short[node.var], as_index(node.value)), widening(node.var))

    def call(node: Call) -> Expr:
        if not isinstance(node.op, GlobalVar):
            return node
        return Call(node.op, [as_index(value) if _is_wide(value) else value for value in node.args], ret_ty=node.ty)

    for bound in nodes_in(function.body, tirx.Bind):
        if _is_wide(bound.var) and narrowed(bound.value) is not None:
            short[bound.var] = tirx.Var(bound.var.name, "int32")
    body = rewritten(tvm_ffi.structural_map(function.body, [(tirx.For, loop), (tirx.Bind, binding), (Call, call)]))
    if is_exported:  # C passes them in 64 bits
        parameters, start = function.params, [tirx.Bind(short[wide], wide.astype("int32")) for wide in integers]
    else:
        parameters, start = [short.get(wide, wide) for wide in function.params], list(map(widening, integers))
    return tirx.PrimFunc(parameters, tirx.stmt_seq(*start, body), function.ret_type, function.attrs)


def _is_wide(value: Expr) -> bool:
    return str(getattr(value.ty, "dtype", "")) == "int64"


def _operands(node: Expr) -> tuple[Expr, ...]:
    return (node.condition, node.true_value, node.false_value) if isinstance(node, tirx.Select) else (node.a, node.b)
