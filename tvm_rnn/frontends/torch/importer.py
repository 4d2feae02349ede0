"""Relax's importer of exported programs, with what it lacks: free sizes, checked indices and recurrent layers."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from tvm import relax, te, tirx
from tvm.ir import Expr
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tvm_rnn import limits
from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.torch import operators, recurrent, sizes
from tvm_rnn.frontends.torch.operators import constants, operator_name
from tvm_rnn.model.graph import Dim, Graph, constant_value, shape_of, simplified, wide
from tvm_rnn.ops.linear import Linear, Lookup


class Importer(ExportedProgramImporter):
    def __init__(self, graph: Graph, symbols: sizes.Symbols) -> None:
        super().__init__()
        self.graph, self.symbols, self.block_builder = graph, symbols, graph.builder
        self.convert_map |= dict.fromkeys(operators.RESHAPES, self._same_values)
        self.convert_map |= {name: partial(self._arithmetic, op) for name, op in operators.ARITHMETIC.items()}
        self.convert_map |= {name: getattr(self, method) for name, method in operators.OWN.items()}

    def run(self, program: torch.export.ExportedProgram, inputs: Mapping[Node, Expr]) -> list[Expr]:
        self.known, self.inputs = constants(program), list(inputs)
        self.env.update((node, self._guarded(node, value)) for node, value in inputs.items())
        for node in operators.computed(program, self.known):
            for source in node.all_input_nodes:
                self._define_static(source)
            if node.op == "call_function":
                self.env[node] = self._conformed(node, self.convert_map[operator_name(node)](node))
        return [self.env[node] for node in program.graph.output_node().args[0]]

    def _define_static(self, node: Node) -> None:
        if node in self.env:
            return
        if node not in self.known:
            self.env[node] = sizes.dim(node.meta["val"], self.symbols)
        elif isinstance(self.known[node], torch.Tensor):
            self.env[node] = relax.const(self.known[node].numpy().copy(), dtype_name(self.known[node].dtype))

    def _guarded(self, node: Node, x: Expr) -> Expr:
        """The library compares the two sizes of every reshape, so it refuses sizes that export ruled out."""
        excess, shape = sum(sizes.assumptions(node.meta["val"], self.symbols)), self._shape(node)
        if not isinstance(excess, int):
            x = self.graph.reshape(x, [math.prod(shape) + excess])
        return self._viewed(x, shape)

    def _shape(self, node: Node) -> list[Dim]:
        shape = [sizes.dim(size, self.symbols) for size in node.meta["val"].shape]
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise mismatch(f"the shape of {operators.label(node)!r}", "no negative size", shape)
        fixed = math.prod(size for size in shape if isinstance(size, int))
        limits.check(f"the elements of {operators.label(node)!r}", fixed, limits.TENSOR_ELEMENTS)
        return shape

    def _viewed(self, x: Expr, shape: Sequence[Dim]) -> Expr:
        found = shape_of(x)
        differences = [simplified(a - b) for a, b in zip(found, shape, strict=False)]
        same = len(found) == len(shape) and all(isinstance(d, int) and not d for d in differences)
        return x if same else self.graph.reshape(x, shape)

    def _conformed(self, node: Node, result: Any) -> Any:
        """Every tensor takes export's formulas for its sizes, so that equal sizes are seen to be equal."""
        if not isinstance(node.meta.get("val"), torch.Tensor):
            return result
        result = self._typed(self.block_builder.normalize(result), node.meta["val"].dtype)
        if isinstance(result, relax.Var):
            self.graph.labels.setdefault(result, operators.label(node))
        return self._viewed(result, self._shape(node))

    def _typed(self, value: Any, dtype: torch.dtype) -> Expr:
        name = dtype_name(dtype)
        if isinstance(value, int | float):
            return relax.const(value, name)
        if not isinstance(value.ty, relax.TensorType):
            return self.block_builder.emit_te(lambda n: te.compute((), lambda: n.astype(name), "size"), value)
        return value if str(value.ty.dtype) == name else self.graph.emit(relax.op.astype(value, name))

    def _arguments(self, node: Node) -> list[Any]:
        """All of them, in the order of the operator's schema, with its defaults."""
        rest = node.target._schema.arguments[len(node.args) :]
        return self._retrieve_args([*node.args, *(node.kwargs.get(a.name, a.default_value) for a in rest)])

    def _same_values(self, node: Node) -> Expr:
        return self.env[node.args[0]]

    def _item_of(self, node: Node) -> Expr:
        source = self.env[node.args[0]]
        if isinstance(source, list) or isinstance(source.ty, relax.TupleType):
            return source[node.args[1]]
        return source

    def _operands(self, node: Node, operands: Sequence[Any], dtype: torch.dtype) -> list[Expr]:
        """In one type, and with the result's sizes wherever they do not broadcast."""
        shape, results = self._shape(node), []
        for operand in (self._typed(operand, dtype) for operand in operands):
            pairs = zip(shape_of(operand), shape[len(shape) - operand.ty.ndim :], strict=True)
            results.append(self._viewed(operand, [1 if isinstance(a, int) and a == 1 else b for a, b in pairs]))
        return results

    def _arithmetic(self, op: Callable[[Expr, Expr], Expr], node: Node) -> Expr:
        dtype = node.meta["val"].dtype
        if dtype == torch.bool:
            examples = [value.meta["val"] if isinstance(value, Node) else value for value in node.args[:2]]
            dtype = torch.result_type(*(0 if isinstance(value, torch.SymInt) else value for value in examples))
        a, b = self._operands(node, self.retrieve_args(node)[:2], dtype)
        alpha = node.args[2] if len(node.args) > 2 else node.kwargs.get("alpha", 1)
        return op(a, b if alpha == 1 else b * self._typed(alpha, dtype))

    def _choice(self, node: Node) -> Expr:
        condition, *choices = self.retrieve_args(node)
        choices = self._operands(node, choices, node.meta["val"].dtype)
        return relax.op.where(*self._operands(node, [condition], torch.bool), *choices)

    def _extreme(self, node: Node) -> Expr:
        x, axes, keep = self._arguments(node)
        return (relax.op.max if operator_name(node) == "amax.default" else relax.op.min)(x, axes or None, keep)

    def _filled(self, node: Node) -> Expr:
        return relax.op.full(self._shape(node), self._typed(self._arguments(node)[1], node.meta["val"].dtype))

    def _expanded(self, node: Node) -> Expr:
        return relax.op.broadcast_to(self.env[node.args[0]], self._shape(node))

    def _joined(self, node: Node) -> Expr:
        (parts, axis), shape = self._arguments(node), self._shape(node)
        axis %= len(shape)
        parts = [self._typed(part, node.meta["val"].dtype) for part in parts]
        parts = [self._viewed(part, [*shape[:axis], shape_of(part)[axis], *shape[axis + 1 :]]) for part in parts]
        return relax.op.concat(parts, axis)

    def _window(self, x: Expr, axis: int, start: Dim, length: Dim, step: int = 1) -> Expr:
        """The library refuses sizes for which the window does not lie within `x`."""
        axis, shape = axis % x.ty.ndim, shape_of(x)
        if step == 1 and isinstance(rest := simplified(shape[axis] - length), int) and not rest:
            return x
        end = wide(start) + (wide(length) - 1) * step + 1
        excess = simplified(tirx.max(tirx.max(end - shape[axis], -wide(start)), wide(0)))
        if isinstance(excess, int) and excess:
            raise mismatch("an index", f"a position on an axis of size {shape[axis]}", start)
        x = self._viewed(self._viewed(x, [*shape[:axis], shape[axis] + excess, *shape[axis + 1 :]]), shape)

        def window(x: te.Tensor, start: Dim, length: Dim) -> te.Tensor:
            extent = [*x.shape[:axis], length, *x.shape[axis + 1 :]]
            return te.compute(extent, lambda *i: x[(*i[:axis], i[axis] * step + start, *i[axis + 1 :])], "window")

        return self.block_builder.emit_te(window, x, start, length)

    def _position(self, node: Node, size: Dim) -> Dim:
        """The start of a slice or the index of a selection, counted from the front."""
        given = node.args[2] if len(node.args) > 2 and node.args[2] is not None else 0
        negative = optimization_hint(given.meta["val"] if isinstance(given, Node) else given) < 0
        return simplified(self._retrieve_args(given) + (size if negative else 0))

    def _sliced(self, node: Node) -> Expr:
        x, axis, _, _, step = self._arguments(node)
        size = wide(shape_of(x)[axis])
        start = simplified(tirx.min(tirx.max(wide(self._position(node, size)), wide(0)), size))
        return self._window(x, axis, start, self._shape(node)[axis], step)

    def _selected(self, node: Node) -> Expr:
        x, axis, _ = self._arguments(node)
        return self._window(x, axis, self._position(node, shape_of(x)[axis]), 1)

    def _pieces(self, node: Node) -> list[Expr]:
        x, lengths, axis = self._arguments(node)
        return [self._window(x, axis, sum(lengths[:index]), length) for index, length in enumerate(lengths)]

    def _checked(self, node: Node, rule: str, size: Dim) -> Expr:
        source = node
        while source.all_input_nodes:
            source = source.all_input_nodes[0]
        names = {variable: spec.name for variable, spec in zip(self.inputs, self.graph.inputs, strict=True)}
        return self.graph.checked(names.get(source, operators.label(node)), rule, self.env[node], size)

    def _lookup(self, node: Node) -> Expr:
        table = self.env[node.args[0]]
        ids = self._checked(node.args[1], "index", shape_of(table)[0])
        if (array := constant_value(table)) is None:
            return relax.op.take(table, ids, 0)
        return self.graph.embedding(operators.label(node), Lookup(array), ids)

    def _taken(self, node: Node) -> Expr:
        x, axis, _ = self._arguments(node)
        return relax.op.take(x, self._checked(node.args[2], "index", shape_of(x)[axis]), axis)

    def _indexed(self, node: Node) -> Expr:
        x, axis = self.env[node.args[0]], len(node.args[1]) - 1
        return relax.op.take(x, self._checked(node.args[1][axis], "wrapped", shape_of(x)[axis]), axis)

    def _product(self, node: Node) -> Expr:
        x, weight, bias = self._arguments(node)
        matrix, offsets = constant_value(weight), constant_value(bias)
        if matrix is None or matrix.ndim != 2 or (offsets is None) != (bias is None):
            return self._linear(node)
        return self.graph.dense(operators.label(node), Linear(matrix, offsets), x)

    def _normalised(self, node: Node) -> Expr:
        x, shape, weight, bias, epsilon, _ = self._arguments(node)
        return self._layer_norm_impl(
            self._viewed(x, [*shape_of(x)[: -len(shape)], *shape]), weight, bias, epsilon, shape
        )

    def _recurrent(self, node: Node) -> list[Expr]:
        source, states, weights, *options = node.args
        directions = int(states[0].meta["val"].shape[0])
        layer = recurrent.layer([self.known[weight].numpy() for weight in weights], directions, *options)
        initial = {
            f"{vector}0": None if operators.is_zero(state, self.known) else self.env[state]
            for vector, state in zip("hc", states, strict=False)
        }
        name, taken = operators.label(node), {site.name for site in self.graph.sites.values()}
        name = next(n for n in (name, *(f"{name}_l{i + 1}" for i in range(len(taken)))) if n not in taken)
        results = self.graph.recurrent(name, layer, self.env[source], ("h",), **initial)
        return [results["h"], *(results[f"{vector}_n"] for vector in layer.cells[0].state)]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
