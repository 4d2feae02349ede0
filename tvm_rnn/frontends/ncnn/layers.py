"""The layers that we read, and the conversion of those with weights."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_rnn import limits
from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.ncnn import elementwise, moving
from tvm_rnn.frontends.ncnn.param import Layer
from tvm_rnn.frontends.ncnn.weights import GATES
from tvm_rnn.model import conventions, products, reducing, shaping
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.sizes import shape_text
from tvm_rnn.model.tensor import Tensor
from tvm_rnn.ops import cells
from tvm_rnn.ops.linear import Linear, Lookup
from tvm_rnn.ops.recurrent import DIRECTIONS, Recurrent


def _embed(layer: Layer, ids: Tensor) -> Tensor:
    if ids.ndim != 1:
        raise mismatch(f"the ids of {layer}", "one axis", shape_text(ids.shape))
    return conventions.clamped_lookup(ids, Lookup(layer.arrays["weight"], layer.arrays.get("bias")))


def _inner_product(layer: Layer, x: Tensor) -> Tensor:
    """Of each row if those are as wide as its weights, and otherwise of the whole blob."""
    linear = Linear(layer.arrays["weight"], layer.arrays.get("bias"))
    width = linear.weight.shape[1]
    if x.ndim != 2 or x.graph.constant(x.shape[1]).numbers("the width of its input") != [width]:
        x = shaping.reshape(x, [width])
    return elementwise.fused_activation(layer, products.linear(x, linear))


def _gemm(layer: Layer, x: Tensor) -> Tensor:
    if x.ndim != 2:
        raise mismatch(f"the input of {layer}", "two axes", shape_text(x.shape))
    alpha, beta, bias = np.float32(layer.real(0, 1)), np.float32(layer.real(1, 1)), layer.arrays.get("bias")
    return products.linear(x, Linear(alpha * layer.arrays["weight"], None if bias is None else alpha * beta * bias))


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


def _recurrent(layer: Layer, x: Tensor, *initial: Tensor) -> list[Tensor]:
    """A vector is one step."""
    backwards = list(DIRECTIONS.values())[layer.integer(2)]
    recurrent = Recurrent(tuple(_cell(layer, direction) for direction in range(len(backwards))), backwards)
    states = [shaping.reshape(state, [len(backwards), 1, -1]) for state in initial]
    (y,), finals = products.recurrent(shaping.unsqueeze(x, [0, 1] if x.ndim == 1 else [1]), recurrent, states)
    return [shaping.flatten(result, 1) for result in (y, *finals)][: len(layer.outputs)]


def _legacy_rnn(layer: Layer, x: Tensor, cont: Tensor) -> Tensor:
    cell, output = conventions.legacy_rnn_weights(**layer.arrays)
    rows = x.shape[:-1]
    steps = rows[0] if rows else 1
    keep = conventions.legacy_cont(shaping.reshape(cont, [steps]))
    y = conventions.caffe_rnn(shaping.reshape(x, [steps, cell.input_width]), keep, cell, output)
    return shaping.reshape(y, [*rows, cell.units])


def _layer_norm(layer: Layer, x: Tensor) -> Tensor:
    if x.ndim > 2 and not layer.integer(0):
        raise layer.wrong(0, "the input's width")
    width = layer.integer(0) or x.shape[-1]
    x.graph.equate(width, x.shape[-1], f"expected rows as wide as its parameter 0, found {shape_text(x.shape)}")
    gamma, beta = (x.graph.constant(layer.arrays[name]) if layer.arrays else None for name in ("gamma", "beta"))
    return reducing.affine(reducing.normalized(x, [-1], layer.real(1, 0.001)), gamma, beta)


class _Kind(NamedTuple):
    convert: Callable[..., Any]  # from the layer and its inputs to one output or a list of them
    ids: Collection[int] = ()  # the parameters that may be other than zero
    inputs: Collection[int] = (1,)
    outputs: Collection[int] = (1,)


_SEVERAL = range(1, limits.NODES)
_KINDS = {
    **{kind: _Kind(formula, (0, 1)) for kind, formula in elementwise.FORMULAS.items()},
    "Input": _Kind(lambda layer: [], (0, 1, 2, 11), inputs=(0,)),
    "MemoryData": _Kind(lambda layer: layer.arrays["data"], (0, 1, 2, 11, 21), inputs=(0,)),
    "Split": _Kind(lambda layer, x: [x] * len(layer.outputs), outputs=_SEVERAL),
    "Noop": _Kind(lambda layer, x: x),
    "Embed": _Kind(_embed, (0, 1, 2, 3, 18)),
    "InnerProduct": _Kind(_inner_product, (0, 1, 2, 9, 10)),
    "Gemm": _Kind(_gemm, (0, 1, 3, 5, 6, 7, 8, 9, 10, 20, 21, 22)),
    "RNN": _Kind(_recurrent, (0, 1, 2), (1, 2), (1, 2)),
    "GRU": _Kind(_recurrent, (0, 1, 2), (1, 2), (1, 2)),
    "LSTM": _Kind(_recurrent, (0, 1, 2, 3), (1, 3), (1, 3)),
    "Softmax": _Kind(lambda layer, x: reducing.softmax(x, [moving.axis_of(layer, 0, x.ndim)]), (0, 1)),
    "LayerNorm": _Kind(_layer_norm, (0, 1, 2)),
    "PReLU": _Kind(elementwise.prelu, (0,)),
    "BinaryOp": _Kind(elementwise.binary, (0, 1, 2), (1, 2)),
    "Eltwise": _Kind(elementwise.eltwise, (0, 1), _SEVERAL),
    "Reshape": _Kind(moving.reshape, (0, 1, 2, 11)),
    "Flatten": _Kind(lambda layer, x: shaping.flatten(x)),
    "Squeeze": _Kind(moving.squeeze, (0, 1, 2, 3, 11)),
    "ExpandDims": _Kind(moving.expand_dims, (3,)),
    "Permute": _Kind(moving.permute, (0,)),
    "Concat": _Kind(
        lambda layer, *parts: shaping.concat(parts, moving.axis_of(layer, 0, parts[0].ndim)), (0,), _SEVERAL
    ),
    "Slice": _Kind(moving.slices, (0, 1, 2), outputs=_SEVERAL),
    "Crop": _Kind(moving.crop, (9, 10, 11)),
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


def convert(graph: Graph, layer: Layer, inputs: Sequence[Tensor]) -> list[Tensor]:
    if layer.kind not in ("Split", "Noop"):
        for name, value in zip(layer.inputs, inputs, strict=True):
            expected = "int64" if layer.kind == "Embed" else "float32"
            if value.dtype != expected:
                raise mismatch(f"the input {name!r} of {layer}", f"{expected} values", value.dtype)
    results = (_legacy_rnn if layer.kind == "LegacyRNN" else _KINDS[layer.kind].convert)(layer, *inputs)
    return (
        results if isinstance(results, list) else [results if isinstance(results, Tensor) else graph.constant(results)]
    )
