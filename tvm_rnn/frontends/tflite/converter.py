"""Relax's TFLite converter, with what it lacks: recurrent loops, free sizes and checked indices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.ir import Expr
from tvm.relax.frontend.tflite.tflite_frontend import ExprTable, OperatorConverter

from tvm_rnn import limits
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.frontends.common import divisible, division_operands, required
from tvm_rnn.frontends.tflite import folding, recurrent
from tvm_rnn.frontends.tflite.file import File, Node, Tensor
from tvm_rnn.model.graph import Dim, Graph, UnknownShapeError, equals, shape_of, simplified
from tvm_rnn.ops.linear import Linear

_FROM_RELAX = """
    ABS ADD ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D CAST CEIL CONCATENATION CONV_2D COS DEPTHWISE_CONV_2D ELU EQUAL
    EXP FLOOR GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND
    LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MUL NEG NOT_EQUAL PACK PAD PADV2 POW
    PRELU REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 REVERSE_V2 RSQRT SELECT_V2 SIN
    SQRT SQUARE SQUARED_DIFFERENCE SUB SUM TANH TILE TRANSPOSE ZEROS_LIKE
""".split()  # noqa: SIM905
# Relax fails on these, ignores an option or trusts an operand. Each is a method: in lower case, after an underscore.
_OWN = """
    BATCH_MATMUL DEQUANTIZE DIV EMBEDDING_LOOKUP EXPAND_DIMS FILL FLOOR_DIV FULLY_CONNECTED GATHER GELU RESHAPE SHAPE
    SLICE SOFTMAX SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TRANSPOSE_CONV UNPACK
""".split()  # noqa: SIM905
_STEPS = "StrideH", "StrideW", "DilationHFactor", "DilationWFactor", "FilterHeight", "FilterWidth"


def unsupported(node: Node) -> str | None:
    """What to call a node that we cannot compile."""
    if node.is_custom != (node.kind == "UNIDIRECTIONAL_SEQUENCE_GRU"):
        return f"custom {node.kind}"
    if node.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM" and any(node.inputs[20:]):
        return f"{node.kind} with layer normalisation"
    if node.kind == "BIDIRECTIONAL_SEQUENCE_LSTM" and any(node.inputs[39:]):
        return f"{node.kind} with an auxiliary input"
    known = node.kind in (*_FROM_RELAX, *_OWN, *recurrent.OPERATORS, "QUANTIZE")  # the last is refused by its type
    return None if known and node.outputs else node.kind


class Converter(OperatorConverter):
    def __init__(self, file: File, graph: Graph, inputs: Mapping[int, Expr]) -> None:
        super().__init__(file.model, file.graph, ExprTable(), graph.builder)
        self.file, self.graph, self.values = file, graph, dict(inputs)
        self.known = {i: t.data for i, t in file.tensors.items() if t.data is not None and i not in inputs}
        self.variables: set[Tensor] = set()

    def convert(self, node: Node) -> None:
        try:
            for tensor, result in zip(node.outputs, self._results(node), strict=True):
                self._define(tensor, result)
        except (Error, UnknownShapeError):
            raise
        except Exception as error:
            if not all(isinstance(size, int) for size in self.graph.dims.values()):
                raise RuntimeError(f"{node} cannot be converted") from error  # build suggests fixing the sizes
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise Error(f"{node} cannot be converted: {reason}") from error

    def _results(self, node: Node) -> Sequence[Any]:
        known = [self.known.get(tensor.index) if tensor else None for tensor in node.inputs]
        if (folded := folding.fold(node, known)) is not None:
            return [folded]
        if node.kind in recurrent.OPERATORS:
            values = [self._operand(node, tensor) for tensor in node.inputs]
            return recurrent.OPERATORS[node.kind](self.graph, self._with_weights(node), values)
        for option in _STEPS:
            if (step := node.option(option, 1)) < 1:
                raise mismatch(f"the {option} of {node}", "at least 1", step)
        if node.kind in _OWN:
            result = getattr(self, f"_{node.kind.lower()}")(node, *node.inputs)
            return result if isinstance(result, list) else [result]
        result = self.bb.normalize(self.convert_map[node.kind](op=node.operator))
        return [result[i] for i in range(len(node.outputs))] if isinstance(result.ty, relax.TupleType) else [result]

    def _define(self, tensor: Tensor, result: Any) -> None:
        if isinstance(result, np.ndarray):
            self.known[tensor.index] = result
            return
        self.known.pop(tensor.index, None)
        self.values[tensor.index] = result = self.graph.emit(result)
        self.graph.labels[result] = tensor.name
        fixed = math.prod(size for size in shape_of(result) if isinstance(size, int))
        limits.check(f"the elements of tensor {tensor.name!r}", fixed, limits.TENSOR_ELEMENTS)
        if str(result.ty.dtype) != tensor.dtype:
            self.values[tensor.index] = self.graph.emit(relax.op.astype(result, tensor.dtype))

    def _operand(self, node: Node, tensor: Tensor | None) -> Expr | None:
        """A variable is the layer's hidden state, and starts at zero."""
        if tensor and tensor.is_variable:
            if tensor in self.variables:
                raise Error(f"{node} shares the variable {tensor.name!r} with another node, which is unsupported")
            self.variables.add(tensor)
        return self.get_expr(tensor.index) if tensor and not tensor.is_variable else None

    def _with_weights(self, node: Node) -> Node:
        return replace(node, inputs=[t and replace(t, data=self.known.get(t.index)) for t in node.inputs])

    # How Relax's converters see tensors. Theirs go by name, which need not be unique, and trust the stored shapes.

    def has_expr(self, index: int) -> bool:
        return index not in self.known

    def get_expr(self, index: int) -> Expr:
        tensor = self.file.tensors[int(index)]
        if index in self.known:
            if self.known[index].dtype == object:
                raise UnknownShapeError
            return relax.const(self.known[index], tensor.dtype)
        if index not in self.values:
            raise Error(f"tensor {tensor.name!r} is read before any node computes it")
        return self.values[index]

    def get_tensor_expr(self, tensor: Any, is_sparse: bool = False) -> Expr:
        return self.get_expr(tensor.tensor_idx)

    def get_tensor_value(self, tensor: Any, is_sparse: bool = False) -> np.ndarray:
        return self._static(self.file.tensors[int(tensor.tensor_idx)])

    def get_tensor_shape(self, tensor: Any) -> Any:
        index = tensor.tensor_idx
        computed = index in self.values or index in self.known
        return shape_of(self.get_expr(index)) if computed else super().get_tensor_shape(tensor)

    def _static(self, tensor: Tensor) -> np.ndarray:
        if tensor.index not in self.known:
            raise Error(f"tensor {tensor.name!r} must be constant or follow from shapes, but depends on input values")
        return self.known[tensor.index]

    def _dequantize(self, node: Node, x: Tensor) -> np.ndarray:
        return self._static(x).astype(np.float32)

    def _shape(self, node: Node, x: Tensor) -> np.ndarray:
        return folding.array_of(shape_of(self.get_expr(x.index)), node.outputs[0].dtype)

    def _fill(self, node: Node, shape: Tensor, value: Tensor) -> Expr:
        return relax.op.full(self._static(shape).tolist(), self.get_expr(value.index))

    def _reshape(self, node: Node, source: Tensor, shape: Tensor | None = None) -> Expr:
        sizes = self._static(shape).ravel().tolist() if shape else node.option("NewShapeAsNumpy").tolist()
        return self._reshaped(node, self.get_expr(source.index), sizes)

    def _reshaped(self, node: Node, x: Expr, sizes: list[Dim]) -> Expr:
        total = math.prod(shape_of(x))
        stated = [size for size in sizes if not isinstance(size, int) or size >= 0]
        if len(stated) == len(sizes) - 1:
            rest = simplified(total // math.prod(stated))
            sizes = [rest if isinstance(size, int) and size < 0 else size for size in sizes]
        difference = simplified(total - math.prod(sizes))
        if len(stated) < len(sizes) - 1 or (isinstance(difference, int) and difference):
            raise mismatch(f"the input of {node}", f"the elements for shape {sizes}", f"shape {shape_of(x)}")
        return self.graph.reshape(x, sizes)

    def _squeeze(self, node: Node, source: Tensor) -> Expr:
        x, axes = self.get_expr(source.index), node.option("SqueezeDimsAsNumpy")
        stated = axes.tolist() if isinstance(axes, np.ndarray) else []
        return relax.op.squeeze(x, stated or [axis for axis, size in enumerate(shape_of(x)) if int(size) == 1])

    def _div(self, node: Node, a: Tensor, b: Tensor) -> Expr:
        quotient = relax.op.divide(*self._division(a, b))
        return self.convert_fused_activation_function(quotient, node.option("FusedActivationFunction"))

    def _floor_div(self, node: Node, a: Tensor, b: Tensor) -> Expr:
        return relax.op.floor_divide(*self._division(a, b))

    def _division(self, a: Tensor, b: Tensor) -> tuple[Expr, Expr]:
        return division_operands(self.graph, b.name, self.get_expr(a.index), self.get_expr(b.index))

    def _split(self, node: Node, axis: Tensor, source: Tensor) -> list[Expr]:
        along, count = self._static(axis).item(), len(node.outputs)
        return self._pieces(source, along, [simplified(shape_of(self.get_expr(source.index))[along] // count)] * count)

    def _split_v(self, node: Node, source: Tensor, sizes: Tensor, axis: Tensor) -> list[Expr]:
        along, stated = self._static(axis).item(), self._static(sizes).tolist()
        rest = simplified(shape_of(self.get_expr(source.index))[along] - sum(stated) - 1)
        return self._pieces(source, along, [rest if equals(size, -1) else size for size in stated])

    def _unpack(self, node: Node, source: Tensor) -> list[Expr]:
        axis = node.option("Axis")
        return [relax.op.squeeze(piece, axis) for piece in self._pieces(source, axis, [1] * len(node.outputs))]

    def _pieces(self, source: Tensor, axis: int, sizes: list[Dim]) -> list[Expr]:
        x = divisible(self.graph, self.get_expr(source.index), axis, sizes)
        return [self._window(x, axis % x.ty.ndim, sum(sizes[:number]), size) for number, size in enumerate(sizes)]

    def _expand_dims(self, node: Node, x: Tensor, axis: Tensor) -> Expr:
        return relax.op.expand_dims(self.get_expr(x.index), self._static(axis).item())

    def _gelu(self, node: Node, x: Tensor) -> Expr:
        return (relax.op.nn.gelu_tanh if node.option("Approximate") else relax.op.nn.gelu)(self.get_expr(x.index))

    def _batch_matmul(self, node: Node, left: Tensor, right: Tensor) -> Expr:
        def factor(tensor: Tensor, option: str) -> Expr:
            x = self.get_expr(tensor.index)
            return relax.op.permute_dims(x, [*range(x.ty.ndim - 2), -1, -2]) if node.option(option) else x

        a, b = self.bb.normalize(factor(left, "AdjX")), factor(right, "AdjY")
        depth, other = shape_of(a)[-1], shape_of(self.bb.normalize(b))[-2]
        reason = f"expected factors of one depth, found {depth} and {other}"
        a = required(self.graph, a, reason, depth - other, other - depth)
        return relax.op.matmul(a if equals(depth, other) else self.graph.reshape(a, [*shape_of(a)[:-1], other]), b)

    def _transpose_conv(self, node: Node, *inputs: Tensor) -> Expr:
        y = self.convert_transpose_conv(node.operator)
        return self.convert_fused_activation_function(y, node.option("FusedActivationFunction"))

    def _softmax(self, node: Node, x: Tensor) -> Expr:
        scores, beta = self.get_expr(x.index), node.option("Beta")
        return relax.op.nn.softmax(scores if beta == 1 else scores * relax.const(float(beta)))

    def _fully_connected(self, node: Node, source: Tensor, weight: Tensor, bias: Tensor | None = None) -> Expr:
        x, matrix = self.get_expr(source.index), self.get_expr(weight.index)
        outputs, width = shape_of(matrix)
        x = self._reshaped(node, x, [*shape_of(x)[:-1], width] if node.option("KeepNumDims") else [-1, width])
        if all(tensor.index in self.known for tensor in (weight, bias) if tensor):
            node = self._with_weights(node)
            dense = Linear(recurrent.weights(node, 1, None, None), recurrent.weights(node, 2, outputs, optional=True))
            y = self.graph.dense(node.name, dense, x)
        else:
            y = relax.op.linear(x, matrix, bias and self.get_expr(bias.index))
        return self.convert_fused_activation_function(y, node.option("FusedActivationFunction"))

    def _gather(self, node: Node, source: Tensor, ids: Tensor) -> Expr:
        if node.option("BatchDims"):
            raise mismatch(f"the batch dimensions of {node}", 0, node.option("BatchDims"))
        x, axis = self.get_expr(source.index), node.option("Axis")
        checked = self.graph.checked(ids.name, "index", self.get_expr(ids.index), shape_of(x)[axis])
        return relax.op.take(x, checked, axis)

    def _embedding_lookup(self, node: Node, ids: Tensor, table: Tensor) -> Expr:
        return self._gather(node, table, ids)

    def _slice(self, node: Node, x: Tensor, begin: Tensor, size: Tensor) -> Expr:
        pairs = zip(self._static(begin).tolist(), self._static(size).tolist(), strict=True)
        items = [slice(start, None if isinstance(n, int) and n < 0 else start + n, 1) for start, n in pairs]
        return self._subscripted(node, self.get_expr(x.index), items)

    def _strided_slice(self, node: Node, x: Tensor, *bounds: Tensor) -> Expr:
        return self._subscripted(node, self.get_expr(x.index), folding.subscript(node, *map(self._static, bounds)))

    def _subscripted(self, node: Node, x: Expr, items: Sequence[Any]) -> Expr:
        """x[items], as in NumPy."""
        gap = next((position for position, item in enumerate(items) if item is Ellipsis), len(items))
        missing = x.ty.ndim - sum(item is not None and item is not Ellipsis for item in items)
        items, axis = [*items[:gap], *[slice(None, None, 1)] * missing, *items[gap + 1 :]], 0
        for item in items:
            if item is None:
                x = self.graph.emit(relax.op.expand_dims(x, axis))
            elif isinstance(item, slice):
                x = self._range(x, axis, item)
            else:
                x, axis = self._element(node, x, axis, item), axis - 1
            axis += 1
        return x

    def _element(self, node: Node, x: Expr, axis: int, index: int) -> Expr:
        size = shape_of(x)[axis]
        if not isinstance(size, int):
            position = self.graph.checked(f"index of {node.name}", "wrapped", relax.const([index], "int64"), size)
            x = self.graph.emit(relax.op.take(x, position, axis))
        elif -size <= index < size:
            x = self._range(x, axis, slice(index % size, index % size + 1, 1))
        else:
            raise mismatch(f"the index of {node}", f"one on an axis of size {size}", index)
        return self.graph.emit(relax.op.squeeze(x, axis))

    def _range(self, x: Expr, axis: int, bounds: slice) -> Expr:
        size, step = shape_of(x)[axis], bounds.step
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def position(index: int | None, default: Dim) -> Dim:
            if index is None:
                return default
            value = tirx.const(index, "int64")
            return tirx.max(size + value, low) if index < 0 else tirx.min(value, high)

        start, stop = (
            position(bounds.start, low if step > 0 else high),
            position(bounds.stop, high if step > 0 else low),
        )
        span = simplified(stop - start if step > 0 else start - stop)
        if step == 1 and isinstance(rest := simplified(size - span), int) and not rest:
            return x
        length = simplified(tirx.max((span + abs(step) - 1) // abs(step), tirx.const(0, "int64")))
        return self._window(x, axis, start, length, step)

    def _window(self, x: Expr, axis: int, start: Dim, length: Dim, step: int = 1) -> Expr:
        def window(x: te.Tensor, start: Dim, length: Dim) -> te.Tensor:
            extent = [*x.shape[:axis], length, *x.shape[axis + 1 :]]
            return te.compute(extent, lambda *i: x[(*i[:axis], i[axis] * step + start, *i[axis + 1 :])], "window")

        return self.bb.emit_te(window, x, simplified(start), length)
