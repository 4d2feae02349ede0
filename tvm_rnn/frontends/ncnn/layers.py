"""The layers that we read, and the conversion of those with weights."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import relax
from tvm.ir import Expr

from tvm_rnn import limits
from tvm_rnn.model import conventions
from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.ncnn import elementwise, shaping
from tvm_rnn.frontends.ncnn.param import Layer
from tvm_rnn.frontends.ncnn.weights import GATES
from tvm_rnn.model.graph import Graph, UnknownShapeError, shape_of
from tvm_rnn.ops import cells
from tvm_rnn.ops.linear import Linear, Lookup
from tvm_rnn.ops.recurrent import DIRECTIONS, Recurrent


def _embed(graph: Graph, layer: Layer, ids: Expr) -> Expr:
    if ids.ty.ndim != 1:
        raise mismatch(f"the ids of {layer}", "one axis", shape_of(ids))
    embedding = Lookup(layer.arrays["weight"], layer.arrays.get("bias"))
    return conventions.clamped_embedding(graph, layer.name, embedding, ids)


def _inner_product(graph: Graph, layer: Layer, x: Expr) -> Expr:
    dense, shape = Linear(layer.arrays["weight"], layer.arrays.get("bias")), shape_of(x)
    width = dense.weight.shape[1]
    if len(shape) == 2 and not isinstance(shape[1], int):
        raise UnknownShapeError
    if len(shape) != 2 or shape[1] != width:
        x = shaping.reshaped(graph, layer, x, [width])
    return elementwise.fused_activation(graph, layer, graph.dense(layer.name, dense, x))


def _gemm(graph: Graph, layer: Layer, x: Expr) -> Expr:
    if x.ty.ndim != 2:
        raise mismatch(f"the input of {layer}", "two axes", shape_of(x))
    alpha, beta, bias = np.float32(layer.real(0, 1)), np.float32(layer.real(1, 1)), layer.arrays.get("bias")
    return graph.dense(
        layer.name, Linear(alpha * layer.arrays["weight"], None if bias is None else alpha * beta * bias), x
    )


def _cell(layer: Layer, direction: int) -> cells.Cell:
    order, arrays = GATES[layer.kind], {name: array[direction] for name, array in layer.arrays.items()}
    bias, hidden_bias = arrays["bias"], None
    if layer.kind == "GRU":  # the candidate has a bias on each side of the reset gate
        bias, hidden_bias = bias[:3], np.concatenate([np.zeros_like(bias[:2]), bias[3:]]).ravel()
    product = conventions.in_our_order(order, arrays["weight"], bias.ravel())
    hidden = conventions.in_our_order(order, arrays["hidden"], hidden_bias)
    if "projection" in arrays:
        return cells.LSTMCell(product, hidden, projection=Linear(arrays["projection"]))
    return {"RNN": cells.RNNCell, "GRU": cells.GRUCell, "LSTM": cells.LSTMCell}[layer.kind](product, hidden)


def _sequence(graph: Graph, layer: Layer, x: Expr, width: int) -> Expr:
    """As [steps, width]. A vector is one step."""
    if x.ty.ndim == 1:
        x = graph.reshape(x, [1, *shape_of(x)])
    return elementwise.conformed(graph, layer, x, [shape_of(x)[0], width])


def _recurrent(graph: Graph, layer: Layer, x: Expr, *initial: Expr) -> list[Expr]:
    backwards = list(DIRECTIONS.values())[layer.integer(2)]
    recurrent = Recurrent(tuple(_cell(layer, direction) for direction in range(len(backwards))), backwards)
    cell = recurrent.cells[0]
    shapes = {vector: [len(backwards), width] for vector, width in cell.state.items()}
    states = {f"{v}0": shaping.reshaped(graph, layer, s, shapes[v]) for v, s in zip(shapes, initial, strict=False)}
    steps, width = shape_of(x := _sequence(graph, layer, x, cell.input_width))
    results = graph.recurrent(layer.name, recurrent, graph.reshape(x, [steps, 1, width]), ("h",), **states)
    finals = [graph.reshape(results[f"{vector}_n"], shape) for vector, shape in shapes.items()]
    return [graph.reshape(results["h"], [steps, math.prod(shapes["h"])]), *finals][: len(layer.outputs)]


def _legacy_rnn(graph: Graph, layer: Layer, x: Expr, cont: Expr) -> Expr:
    cell, output = conventions.legacy_rnn_weights(**layer.arrays)
    *rows, _ = shape_of(x)
    steps = rows[0] if rows else 1
    x = shaping.reshaped(graph, layer, x, [steps, cell.input_width])
    keep = conventions.legacy_cont(graph, shaping.reshaped(graph, layer, cont, [steps]))
    return graph.reshape(conventions.caffe_rnn(graph, layer.name, cell, output, x, keep), [*rows, cell.units])


def _softmax(graph: Graph, layer: Layer, x: Expr) -> Expr:
    return relax.op.nn.softmax(x, shaping.axis_of(layer, 0, x.ty.ndim))


def _layer_norm(graph: Graph, layer: Layer, x: Expr) -> Expr:
    shape = shape_of(x)
    width = layer.integer(0) or shape[-1]
    if not isinstance(shape[-1], int) or shape[-1] != width or (len(shape) > 2 and not layer.integer(0)):
        raise layer.wrong(0, f"the input's width, {shape[-1]}")
    gamma, beta = layer.arrays.get("gamma", np.ones(width)), layer.arrays.get("beta", np.zeros(width))
    return relax.op.nn.layer_norm(
        x, relax.const(gamma, "float32"), relax.const(beta, "float32"), -1, layer.real(1, 0.001)
    )


def _formula(graph: Graph, layer: Layer, x: Expr) -> Expr:
    return elementwise.apply(graph, elementwise.FORMULAS[layer.kind](layer), x)


class _Kind(NamedTuple):
    convert: Callable[..., Any]  # from the graph, the layer and its inputs to one output or a list of them
    ids: Collection[int] = ()  # the parameters that may be other than zero
    inputs: Collection[int] = (1,)
    outputs: Collection[int] = (1,)


_SEVERAL = range(1, limits.NODES)
_KINDS = {
    **dict.fromkeys(elementwise.FORMULAS, _Kind(_formula, (0, 1))),
    "Input": _Kind(lambda graph, layer: [], (0, 1, 2, 11), inputs=(0,)),
    "MemoryData": _Kind(lambda graph, layer: relax.const(layer.arrays["data"]), (0, 1, 2, 11, 21), inputs=(0,)),
    "Split": _Kind(lambda graph, layer, x: [x] * len(layer.outputs), outputs=_SEVERAL),
    "Noop": _Kind(lambda graph, layer, x: x),
    "Embed": _Kind(_embed, (0, 1, 2, 3, 18)),
    "InnerProduct": _Kind(_inner_product, (0, 1, 2, 9, 10)),
    "Gemm": _Kind(_gemm, (0, 1, 3, 5, 6, 7, 8, 9, 10, 20, 21, 22)),
    "RNN": _Kind(_recurrent, (0, 1, 2), (1, 2), (1, 2)),
    "GRU": _Kind(_recurrent, (0, 1, 2), (1, 2), (1, 2)),
    "LSTM": _Kind(_recurrent, (0, 1, 2, 3), (1, 3), (1, 3)),
    "Softmax": _Kind(_softmax, (0, 1)),
    "LayerNorm": _Kind(_layer_norm, (0, 1, 2)),
    "PReLU": _Kind(elementwise.prelu, (0,)),
    "BinaryOp": _Kind(elementwise.binary, (0, 1, 2), (1, 2)),
    "Eltwise": _Kind(elementwise.eltwise, (0, 1), _SEVERAL),
    "Reshape": _Kind(shaping.reshape, (0, 1, 2, 11)),
    "Flatten": _Kind(shaping.flatten),
    "Squeeze": _Kind(shaping.squeeze, (0, 1, 2, 3, 11)),
    "ExpandDims": _Kind(shaping.expand_dims, (3,)),
    "Permute": _Kind(shaping.permute, (0,)),
    "Concat": _Kind(shaping.concat, (0,), _SEVERAL),
    "Slice": _Kind(shaping.slices, (0, 1, 2), outputs=_SEVERAL),
    "Crop": _Kind(shaping.crop, (9, 10, 11)),
}
_INT8_IDS = {"InnerProduct": 8, "Gemm": 18, **dict.fromkeys(GATES, 8)}


def unsupported(layer: Layer) -> str | None:
    """What to call a layer that we cannot compile."""
    kind, values = _KINDS.get(layer.kind), layer.values
    if kind is None:
        return layer.kind
    if values.get(_INT8_IDS.get(layer.kind, -1)):
        return f"{layer.kind} with int8 activations"
    if len(layer.inputs) not in kind.inputs or len(layer.outputs) not in kind.outputs:
        return f"{layer.kind} with {len(layer.inputs)} input(s) and {len(layer.outputs)} output(s)"
    if unknown := [key for key, value in values.items() if value and key not in kind.ids]:
        return f"{layer.kind} with parameter {unknown[0]}"
    codes = {"UnaryOp": {*elementwise.UNARY}, "BinaryOp": {*elementwise.BINARY, *elementwise.SWAPPED}}
    if layer.kind in codes and layer.integer(0) not in codes[layer.kind]:
        return f"{layer.kind} with operation {values[0]}"
    if layer.kind == "Gemm" and (not values.get(5) or values.get(10, 0) not in (-1, 0, 4)):
        return "Gemm other than by constant weights with a bias per column"
    if layer.kind == "Softmax" and values.get(0) and not values.get(1):
        return "Softmax with an axis from before ncnn corrected it"
    return None


def convert(graph: Graph, layer: Layer, inputs: Sequence[Expr]) -> list[Expr]:
    if layer.kind not in ("Split", "Noop"):
        for name, value in zip(layer.inputs, inputs, strict=True):
            expected = "int64" if layer.kind == "Embed" else "float32"
            if str(value.ty.dtype) != expected:
                raise mismatch(f"the input {name!r} of {layer}", f"{expected} values", value.ty.dtype)
    results = (_legacy_rnn if layer.kind == "LegacyRNN" else _KINDS[layer.kind].convert)(graph, layer, *inputs)
    return [graph.emit(result) for result in (results if isinstance(results, list) else [results])]
