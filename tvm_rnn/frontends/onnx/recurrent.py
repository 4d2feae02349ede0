"""ONNX's RNN, GRU and LSTM."""

from typing import Any

import numpy as np
from tvm import relax
from tvm.ir import Expr

from tvm_rnn import arguments
from tvm_rnn.model.conventions import in_our_order
from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.onnx.node import Node, UnsupportedError
from tvm_rnn.ops import activations, cells
from tvm_rnn.ops.recurrent import DIRECTIONS, Recurrent

# Each operator's cell, its order of gates, and the options that its activations fill, with their defaults.
_OPERATORS: dict[str, tuple[type[cells.Cell], str, dict[str, str]]] = {
    "RNN": (cells.RNNCell, "h", {"activation": "tanh"}),
    "GRU": (cells.GRUCell, "zrn", {"gate_activation": "sigmoid", "activation": "tanh"}),
    "LSTM": (cells.LSTMCell, "iofg", {"gate_activation": "sigmoid", "activation": "tanh", "output_activation": "tanh"}),
}
_TAKES_BETA = {"affine", "scaled_tanh", "hard_sigmoid"}
_TAKES_ALPHA = _TAKES_BETA | {"leaky_relu", "thresholded_relu", "elu"}


def convert(node: Node) -> list[Expr]:
    graph, batch_first = node.graph, node.attributes.get("layout", 0) == 1
    direction = arguments.option(
        f"the direction of {node.label!r}", node.attributes.get("direction", "forward"), list(DIRECTIONS)
    )
    axes = ("bt", "btd") if batch_first else ("tb", "tdb")
    layer = Recurrent(_cells(node, len(DIRECTIONS[direction])), DIRECTIONS[direction], *axes)

    def state(tensor: Any) -> Any:
        return relax.op.permute_dims(tensor, [1, 0, 2]) if batch_first and tensor is not None else tensor

    others = {f"{vector}0": state(node.tensor(position)) for position, vector in enumerate(layer.cells[0].state, 5)}
    if node.given(4) is not None:
        others["lengths"] = graph.checked(node.proto.input[4], "length", node.tensor(4), node.shape(0)[batch_first])
    results = graph.recurrent(node.label, layer, node.tensor(0), ("h",), **others)
    return [results["h"], *(state(results[f"{vector}_n"]) for vector in layer.cells[0].state)]


def _cells(node: Node, directions: int) -> tuple[cells.Cell, ...]:
    kind, order, defaults = _OPERATORS[node.proto.op_type]
    if node.constant(1, "weights").dtype != np.float32:
        raise UnsupportedError(f"in {node.inputs[1].dtype}")

    def weights(position: int, name: str, *shape: int | str) -> Any:
        return arguments.optional_weights(
            f"{name} of {node.label!r}", node.constant(position, "weights"), [directions, *shape]
        )

    units = node.attributes.get("hidden_size", node.shape(2)[-1])
    rows = len(order) * units
    w, r, b, p = (
        weights(1, "W", rows, "inputs"),
        weights(2, "R", rows, units),
        weights(3, "B", 2 * rows),
        weights(7, "P", 3 * units),
    )
    functions = iter(_activations(node, list(defaults.values()) * directions))

    def cell(d: int) -> cells.Cell:
        options: dict[str, Any] = {name: next(functions) for name in defaults}
        if kind is cells.GRUCell:
            options["reset_after"] = bool(node.attributes.get("linear_before_reset"))
        if kind is cells.LSTMCell:
            options["coupled"] = bool(node.attributes.get("input_forget"))
        if p is not None:
            options["constants"] = {f"peephole_{gate}": row for gate, row in zip("iof", np.split(p[d], 3), strict=True)}
        input_bias, hidden_bias = (None, None) if b is None else np.split(b[d], 2)
        products = in_our_order(order, w[d], input_bias), in_our_order(order, r[d], hidden_bias)
        return kind(*products, clip=node.attributes.get("clip"), **options)

    return tuple(map(cell, range(directions)))


def _activations(node: Node, defaults: list[str]) -> list[activations.Activation]:
    """Alphas and betas are listed only for the activations that take them."""
    ours = {name.replace("_", ""): name for name in activations.NAMES}
    names = [name.decode().lower() for name in node.attributes.get("activations", [])] or defaults
    if len(names) < len(defaults):
        raise mismatch(f"the number of activations of {node.label!r}", len(defaults), len(names))
    alphas, betas = iter(node.attributes.get("activation_alpha", [])), iter(node.attributes.get("activation_beta", []))
    functions = []
    for given in names:
        name = ours[arguments.option(f"an activation of {node.label!r}", given, list(ours))]
        alpha, beta = (
            next(alphas, None) if name in _TAKES_ALPHA else None,
            next(betas, None) if name in _TAKES_BETA else None,
        )
        functions.append(activations.Activation(name, alpha, beta))
    return functions
