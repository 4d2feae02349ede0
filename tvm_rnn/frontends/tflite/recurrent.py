"""TFLite's fused recurrent operators. Each takes the node's inputs, with None for absent ones and for variables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax
from tvm.ir import Expr

from tvm_rnn.model import conventions
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.frontends.tflite.file import Node
from tvm_rnn.model.graph import Graph, shape_of
from tvm_rnn.ops import cells
from tvm_rnn.ops.activations import SIGMOID, TANH, Activation
from tvm_rnn.ops.linear import Linear
from tvm_rnn.ops.recurrent import Recurrent

_ACTIVATIONS = {
    0: Activation("identity"),
    1: Activation("relu"),
    2: Activation("clip", -1, 1),
    3: Activation("clip", 0, 6),
    4: TANH,
}
Values = Sequence[Expr | None]


def weights(node: Node, position: int, *shape: int | None, optional: bool = False) -> Any:
    """A constant input. None in its shape is any size."""
    tensor = node.inputs[position] if position < len(node.inputs) else None
    if tensor is None and optional:
        return None
    if tensor is None or tensor.data is None or tensor.dtype != "float32":
        raise Error(f"input {position} of {node} must be constant float weights")
    found = tensor.data.shape
    if len(found) != len(shape) or any(not n or n != (size or n) for n, size in zip(found, shape, strict=True)):
        raise mismatch(f"the shape of input {position} of {node}", [size or "any" for size in shape], list(found))
    return tensor.data


def _activation(node: Node) -> Activation:
    if (code := node.option("FusedActivationFunction")) not in _ACTIVATIONS:
        raise mismatch(f"the activation of {node}", "none, relu, relu_n1_to_1, relu6 or tanh", f"code {code}")
    return _ACTIVATIONS[code]


def _lstm_cell(node: Node, first: int) -> cells.LSTMCell:
    """From the 17 inputs that start at `first`: 4 input and 4 hidden matrices, 3 peepholes, 4 biases, a projection."""
    units, inputs = weights(node, first + 1, None, None).shape
    projection = weights(node, first + 15, None, units, optional=True)
    width, coupled = units if projection is None else len(projection), node.inputs[first] is None

    def gates(start: int, count: int, *shape: int) -> list[np.ndarray]:
        """A coupled input gate is 1 - sigmoid(forget), which is sigmoid(-forget)."""
        others = [weights(node, first + start + gate, *shape) for gate in range(1, count)]
        return [-others[0] if coupled else weights(node, first + start, *shape), *others]

    diagonal = node.option("DiagonalRecurrentTensors")
    hidden = list(map(np.diag, gates(4, 4, width))) if diagonal else gates(4, 4, units, width)
    peepholes = gates(8, 3, units) if node.inputs[first + 10] else []
    cell_clip, projection_clip = node.option("CellClip"), node.option("ProjClip")
    projection_bias = weights(node, first + 16, width, optional=True)
    return cells.LSTMCell(
        Linear(np.concatenate(gates(0, 4, units, inputs)), np.concatenate(gates(11, 4, units))),
        Linear(np.concatenate(hidden)),
        activation=_activation(node),
        gate_activation=SIGMOID,
        output_activation=_activation(node),
        constants={f"peephole_{gate}": row for gate, row in zip("ifo", peepholes, strict=False)},
        cell_clip=cell_clip if cell_clip > 0 else None,
        projection=None if projection is None else Linear(projection, projection_bias),
        projection_clip=projection_clip if projection_clip > 0 else None,
    )


def _run(graph: Graph, node: Node, cell: cells.Cell, x: Expr, states: Values, backwards: bool = False) -> list[Expr]:
    """Every step's output, and the last state."""
    if x.ty.ndim != 3:
        raise mismatch(f"the input of {node}", "three axes", shape_of(x))
    axes = "tb" if node.is_time_major else "bt"
    initial = {f"{vector}0": state for vector, state in zip(cell.state, states, strict=True)}
    name = f"{node.name}_backward" if backwards else node.name
    results = graph.recurrent(name, Recurrent((cell,), (backwards,), axes, f"{axes}d"), x, ("h",), **initial)
    y, last = results["h"], results["h_n"]
    return [graph.reshape(y, [*shape_of(x)[:2], cell.state["h"]]), graph.reshape(last, shape_of(last)[1:])]


def lstm(graph: Graph, node: Node, values: Values) -> list[Expr]:
    return _run(graph, node, _lstm_cell(node, 1), values[0], values[18:20])[:1]


def bidirectional_lstm(graph: Graph, node: Node, values: Values) -> list[Expr]:
    forward, _ = _run(graph, node, _lstm_cell(node, 1), values[0], values[35:37])
    backward, _ = _run(graph, node, _lstm_cell(node, 18), values[0], values[37:39], backwards=True)
    return [relax.op.concat([forward, backward], -1)] if node.option("MergeOutputs") else [forward, backward]


def rnn(graph: Graph, node: Node, values: Values) -> list[Expr]:
    units = len(weight := weights(node, 1, None, None))
    products = Linear(weight, weights(node, 3, units)), Linear(weights(node, 2, units, units))
    return _run(graph, node, cells.RNNCell(*products, activation=_activation(node)), values[0], values[4:5])[:1]


def gru(graph: Graph, node: Node, values: Values) -> list[Expr]:
    units, width = (candidate := weights(node, 4, None, None)).shape
    gates = weights(node, 2, 2 * units, width), weights(node, 3, 2 * units)
    return _run(graph, node, conventions.tflite_gru(*gates, candidate, weights(node, 5, units)), values[0], values[1:2])


OPERATORS = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm,
    "BIDIRECTIONAL_SEQUENCE_LSTM": bidirectional_lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": rnn,
    "UNIDIRECTIONAL_SEQUENCE_GRU": gru,
}
