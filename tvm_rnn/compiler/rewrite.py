"""Hands the heavy operators of an imported model to our schedules, and makes views of what only reshapes."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm_ffi
from tvm import relax
from tvm.ir import Call, Expr, Op
from tvm.relax.expr_functor import PyExprMutator, mutator

from tvm_rnn.compiler.convolutions import convolution
from tvm_rnn.graph import Graph, constant_value, shape_of, used_variables
from tvm_rnn.ops.linear import Dense, Embedding

_CONVOLUTIONS = {f"nn.conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_transpose")}


def rewrite(graph: Graph) -> None:
    """Replaces the graph's module."""
    main = graph.module["main"]
    rewriter = _Rewriter(graph, main)
    graph.builder = rewriter.builder_
    graph.builder.update_func(graph.module.get_global_var("main"), rewriter.visit_expr(main))
    if rewriter.failures:
        raise rewriter.failures[0]
    graph.module = graph.builder.get()


def operator_name(value: Any) -> str:
    return value.op.name.removeprefix("relax.") if isinstance(value, Call) and isinstance(value.op, Op) else ""


@mutator
class _Rewriter(PyExprMutator):
    def __init__(self, graph: Graph, main: relax.Function) -> None:
        super().__init__(graph.module)
        self.graph = graph
        bindings = [binding for block in main.body.blocks for binding in block.bindings]
        self.uses = Counter(variable for binding in bindings for variable in used_variables(binding.value))
        self.constants: dict[relax.Var, np.ndarray] = {}  # transposed weights and the like
        # How to redo each product with a bias added, and the axis of its outputs.
        self.products: dict[relax.Var, tuple[Callable[[np.ndarray], Expr], int]] = {}
        self.binding: relax.Var | None = None
        self.failures: list[Exception] = []

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        self.binding = binding.var
        super().visit_var_binding_(binding)

    def visit_call_(self, original: Call) -> Expr:
        try:
            return self._rewritten(original)
        except Exception as error:  # raised once the function is complete, as TVM logs an unfinished one
            self.failures.append(error)
            return original

    def _rewritten(self, original: Call) -> Expr:
        call, name = self.builder_.normalize(self.visit_expr_post_order(original)), operator_name(original)
        known = [self.constants.get(argument, constant_value(argument)) for argument in original.args]
        if _only_reshapes(name, call):
            source = call.args[0].fields[0] if name == "concat" else call.args[0]
            if known[0] is not None:
                self.constants[self.binding] = known[0].reshape(shape_of(call))
            return relax.op.reshape(source, shape_of(call))
        if name == "permute_dims" and known[0] is not None:
            self.constants[self.binding] = known[0].transpose(_permutation(call))
        if name == "add":
            return self._with_bias(original, call, known)
        if name == "power" and known[1] is not None and known[1].ndim == 0 and known[1] >= 3:
            return _high_power(call, known[1])
        if name == "nn.batch_norm" and all(array is not None for array in known[1:]):
            return _batch_norm(call, known[1:])
        if len(known) == 2 and all(array is None or array.dtype == np.float32 for array in known):
            call = self._with_weights(name, call, *known)
        if operator_name(call) == "take" and call.attrs.mode == "fast":  # which logs a warning, though ids are checked
            return relax.op.take(*call.args, call.attrs.axis, mode="clip")
        return call

    def _with_weights(self, name: str, call: Call, left: np.ndarray | None, right: np.ndarray | None) -> Expr:
        graph, (a, b) = self.graph, call.args
        label = graph.label(self.binding, name)
        if name == "take" and left is not None and right is None and left.ndim == 2 and call.attrs.axis == 0:
            return graph.embedding(label, Embedding(left), graph.emit(relax.op.astype(b, "int64")))
        if name == "matmul" and left is None and right is not None and right.ndim == 2:
            return self._product(lambda bias: graph.dense(label, Dense(right.T, bias), a), -1)
        if name == "matmul" and right is None and left is not None and left.ndim == 2 and b.ty.ndim >= 2:
            swap = [*range(b.ty.ndim - 2), -1, -2]
            columns = graph.emit(relax.op.permute_dims(b, swap))
            return self._product(
                lambda bias: relax.op.permute_dims(graph.dense(label, Dense(left, bias), columns), swap), -2
            )
        if name in _CONVOLUTIONS and left is None and right is not None:
            axis = str(call.attrs.out_layout).index("C") - call.ty.ndim
            return self._product(lambda bias: convolution(graph, label, call, right, bias), axis)
        return call

    def _product(self, make: Callable[[Any], Expr], axis: int) -> Expr:
        self.products[self.binding] = make, axis
        return make(None)

    def _with_bias(self, add: Call, call: Call, known: list[np.ndarray | None]) -> Expr:
        for product, bias in zip(add.args, known[::-1], strict=True):
            if bias is not None and product in self.products and self.uses[product] == 1:
                make, axis = self.products[product]
                along_outputs = bias.ndim >= -axis and bias.shape[axis] == bias.size == shape_of(product)[axis]
                if along_outputs and bias.ndim <= product.ty.ndim:
                    return make(bias.ravel())
        return call


def _permutation(call: Call) -> list[int]:
    rank = call.ty.ndim
    return list(range(rank))[::-1] if call.attrs.axes is None else [int(axis) % rank for axis in call.attrs.axes]


def _only_reshapes(name: str, call: Call) -> bool:
    if name == "permute_dims":
        sizes = shape_of(call.args[0])
        moved = [axis for axis in _permutation(call) if not (isinstance(sizes[axis], int) and sizes[axis] == 1)]
        return moved == sorted(moved)
    if name == "astype":
        return call.ty.dtype == call.args[0].ty.dtype
    if name == "concat":
        return isinstance(call.args[0], relax.Tuple) and len(call.args[0].fields) == 1
    if name == "strided_slice" and len(call.args) > 4 and any(int(getattr(s, "value", s)) != 1 for s in call.args[4]):
        return False
    if name in ("strided_slice", "broadcast_to"):
        return tvm_ffi.structural_equal(math.prod(shape_of(call)), math.prod(shape_of(call.args[0])))
    return name in ("reshape", "squeeze", "expand_dims", "flatten")


def _high_power(call: Call, exponent: np.ndarray) -> Expr:
    """TVM logs a warning for a scalar exponent of 3 or more."""
    x = call.args[0]
    if exponent in (3, 4):
        return x * x * x if exponent == 3 else x * x * x * x
    y = relax.op.power(x, relax.const(exponent.reshape(1)))
    return y if x.ty.ndim else relax.op.reshape(y, [])


def _batch_norm(call: Call, statistics: list[Any]) -> Expr:
    scale, shift, mean, variance = statistics
    x = call.args[0]
    shape = [-1] + [1] * (x.ty.ndim - 1 - call.attrs.axis % x.ty.ndim)
    factor = scale / np.sqrt(variance + np.float32(call.attrs.epsilon))
    y = x * relax.const(factor.reshape(shape)) + relax.const((shift - mean * factor).reshape(shape))
    return relax.Tuple([y, call.args[3], call.args[4]])
