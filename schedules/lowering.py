"""Turns a scheduled tensor expression into a function of plain pointers and integers."""

from collections.abc import Mapping, Sequence

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx
from tvm.ir import Call, Expr

from tvm_rnn.errors import Error
from tvm_rnn.ops import approximations
from tvm_rnn.ops.linear import DOT4
from tvm_rnn.schedules import intrinsics
from tvm_rnn.schedules.settings import Machine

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
    tirx.transform.StmtSimplify(),
    tirx.transform.VectorizeLoop(),
    tirx.transform.UnrollLoop(),
    tirx.transform.ConvertSSA(),
)
_LIBM = {"acos", "acosh", "asin", "asinh", "atan2", "atanh", "cosh", "exp2", "exp10", "fmod", "hypot", "sinh", "tan"}


def schedule_of(tensors: Sequence[te.Tensor]) -> s_tir.Schedule:
    return s_tir.Schedule(te.create_prim_func(list(tensors), index_dtype_override="int64"))


def substitute(node: tvm_ffi.Object, replacements: Mapping[tirx.Var, Expr]) -> tvm_ffi.Object:
    return tvm_ffi.structural_map(node, (tirx.Var, lambda var: replacements.get(var, var)))


def lower(function: tirx.PrimFunc, machine: Machine, row_strides: Mapping[str, int] | None = None) -> tirx.PrimFunc:
    """Each buffer parameter becomes a pointer that need only be aligned to its elements.

    A parameter in `row_strides` is a window on a wider array. Pointers may overlap.
    """
    windows = {p: _window(p, row_strides[p.name]) for p in function.params if p.name in (row_strides or ())}
    function = tirx.PrimFunc([windows.get(p, p) for p in function.params], substitute(function.body, windows))
    module = tvm.IRModule({"main": function.with_attr("s_tir", True)})
    for step in _PASSES:
        module = step(module)
    function = module["main"]

    pointers = {p: tirx.Var(p.name, p.data.ty) for p in function.params if tirx.is_buffer_var(p)}

    def expand(node: Expr) -> Expr:
        if isinstance(node, Call) and node.op.name == "tirx.buffer_data":
            return pointers.get(node.args[0], node)
        return _expand_intrinsic(node, machine)

    body = tvm_ffi.structural_map(function.body, ((Call, tirx.Add, tirx.Min, tirx.Max), expand))
    return tirx.PrimFunc([pointers.get(p, p) for p in function.params], body)


def _window(buffer: tirx.Var, row_stride: int) -> tirx.Var:
    strides = [1]
    for extent in buffer.shape[:1:-1]:
        strides.insert(0, strides[0] * int(extent))
    strides = [tirx.const(stride, "int64") for stride in (row_stride, *strides)]
    return tirx.decl_buffer(buffer.shape, buffer.dtype, buffer.name, strides=strides, layout=None)


def _expand_intrinsic(node: Expr, machine: Machine) -> Expr:
    is_float = str(node.ty).startswith("float")
    if isinstance(node, tirx.Add):
        is_dot = isinstance(node.b, Call) and node.b.op.name == DOT4
        return intrinsics.dot4(machine, node.a, *node.b.args) if is_dot else node
    if isinstance(node, tirx.Min | tirx.Max):
        x, bound = (node.b, node.a) if isinstance(node.a, tirx.FloatImm | tirx.Broadcast) else (node.a, node.b)
        keep_nan = approximations.minimum if isinstance(node, tirx.Min) else approximations.maximum
        return keep_nan(x, bound) if is_float else node
    name = node.op.name.split(".")[-1]
    if name in approximations.BY_NAME and str(node.ty).startswith("float32"):
        return approximations.BY_NAME[name](*node.args)
    if name in approximations.BY_NAME or name in _LIBM:
        raise Error(f"unsupported function: {name} of {str(node.ty).split('x')[0]} values")
    return node
