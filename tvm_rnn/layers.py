"""Layers from weight arrays, with PyTorch's argument names, gate order and time-major shapes."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tvm import relax, te, tirx
from tvm.ir import Expr

from tvm_rnn import arguments, conventions
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.graph import Graph, Model, Shapes, shape_of
from tvm_rnn.ops import activations, cells, linear
from tvm_rnn.ops.recurrent import DIRECTIONS, Recurrent

__all__ = ["GRU", "LSTM", "RNN", "Dense", "Embedding", "Sequential"]


class _Layer(Model):
    _input_width: int | None  # None for ids
    _output_width: int

    def trace(self, shapes: Shapes) -> Graph:
        return Sequential(self).trace(shapes)

    @abstractmethod
    def _apply(self, graph: Graph, name: str, x: Expr, **others: Expr) -> Mapping[str, Expr]:
        """Gives y, and any final states."""


class Embedding(_Layer):
    """y = weight[x]. An id outside the table is refused."""

    def __init__(self, weight: ArrayLike) -> None:
        self._embedding = linear.Embedding(arguments.weights("weight", weight, ["ids", "width"]))
        self._input_width, self._output_width = None, self._embedding.table.shape[1]

    def _apply(self, graph: Graph, name: str, x: Expr, **others: Expr) -> Mapping[str, Expr]:
        return {"y": graph.embedding(name, self._embedding, graph.checked("x", "index", x, len(self._embedding.table)))}


class Dense(_Layer):
    """y = x @ weight.T + bias"""

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None) -> None:
        matrix = arguments.weights("weight", weight, ["outputs", "inputs"])
        self._dense = linear.Dense(matrix, arguments.optional_weights("bias", bias, [len(matrix)]))
        self._output_width, self._input_width = matrix.shape

    def _apply(self, graph: Graph, name: str, x: Expr, **others: Expr) -> Mapping[str, Expr]:
        return {"y": graph.dense(name, self._dense, x)}


class _Weights:
    """Checks a recurrent layer's arrays, which gain a leading axis of two when it is bidirectional."""

    def __init__(self, reverse: Any, bidirectional: Any) -> None:
        reverse, self.both = arguments.flag("reverse", reverse), arguments.flag("bidirectional", bidirectional)
        if reverse and self.both:
            raise Error("reverse and bidirectional: expected at most one of them, found both")
        self.backwards = DIRECTIONS["bidirectional" if self.both else "reverse" if reverse else "forward"]

    def take(self, name: str, value: Any, *shape: int | str, optional: bool = False) -> list[Any]:
        """One array for each direction."""
        if value is None and optional:
            return [None] * len(self.backwards)
        return (
            list(arguments.weights(name, value, [2, *shape])) if self.both else [arguments.weights(name, value, shape)]
        )

    def products(self, order: str, arrays: Iterable[Any], units: int | None = None) -> list[tuple[linear.Dense, ...]]:
        """Each direction's input and hidden products. `units` is given only where it is not the state's width."""
        weight_ih, weight_hh, bias_ih, bias_hh = arrays
        hidden = self.take("weight_hh", weight_hh, f"{len(order)} * hidden", "hidden")[0].shape[1]
        rows = len(order) * (units or hidden)
        hh = self.take("weight_hh", weight_hh, rows, hidden), self.take("bias_hh", bias_hh, rows, optional=True)
        ih = self.take("weight_ih", weight_ih, rows, "inputs"), self.take("bias_ih", bias_ih, rows, optional=True)
        dense = partial(conventions.in_our_order, order)
        return list(zip(map(dense, *ih), map(dense, *hh), strict=True))


def _activation(name: str, value: Any) -> activations.Activation:
    return activations.Activation(arguments.option(name, value, activations.NAMES))


class _RecurrentLayer(_Layer):
    def __init__(self, directions: Iterable[cells.Cell], backwards: tuple[bool, ...]) -> None:
        self._layer = Recurrent(tuple(directions), backwards)
        cell = self._layer.cells[0]
        self._input_width, self._output_width = cell.input_width, len(backwards) * cell.state["h"]

    def _apply(self, graph: Graph, name: str, x: Expr, **others: Expr) -> Mapping[str, Expr]:
        results = graph.recurrent(name, self._layer, x, ("h",), **others)
        return {"y": graph.reshape(results.pop("h"), [*shape_of(x)[:2], self._output_width]), **results}


class RNN(_RecurrentLayer):
    """h = nonlinearity(weight_ih @ x + bias_ih + weight_hh @ h + bias_hh)"""

    def __init__(
        self,
        weight_ih: ArrayLike,
        weight_hh: ArrayLike,
        bias_ih: ArrayLike | None = None,
        bias_hh: ArrayLike | None = None,
        *,
        nonlinearity: str = "tanh",
        clip: float | None = None,
        reverse: bool = False,
        bidirectional: bool = False,
    ) -> None:
        given = _Weights(reverse, bidirectional)
        options = arguments.optional_positive("clip", clip), _activation("nonlinearity", nonlinearity)
        products = given.products("h", (weight_ih, weight_hh, bias_ih, bias_hh))
        super().__init__((cells.RNN(ih, hh, *options) for ih, hh in products), given.backwards)


class GRU(_RecurrentLayer):
    """Gates r, z, n. Without `reset_after`, r multiplies the state before its product instead of after."""

    def __init__(
        self,
        weight_ih: ArrayLike,
        weight_hh: ArrayLike,
        bias_ih: ArrayLike | None = None,
        bias_hh: ArrayLike | None = None,
        *,
        reset_after: bool = True,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        clip: float | None = None,
        reverse: bool = False,
        bidirectional: bool = False,
    ) -> None:
        given = _Weights(reverse, bidirectional)
        options: dict[str, Any] = {
            "clip": arguments.optional_positive("clip", clip),
            "activation": _activation("activation", activation),
            "gate_activation": _activation("gate_activation", gate_activation),
            "reset_after": arguments.flag("reset_after", reset_after),
        }
        products = given.products("rzn", (weight_ih, weight_hh, bias_ih, bias_hh))
        super().__init__((cells.GRU(ih, hh, **options) for ih, hh in products), given.backwards)


class LSTM(_RecurrentLayer):
    """Gates i, f, g, o. `weight_hr` projects the output, and `peepholes` has a row each for i, f and o."""

    def __init__(
        self,
        weight_ih: ArrayLike,
        weight_hh: ArrayLike,
        bias_ih: ArrayLike | None = None,
        bias_hh: ArrayLike | None = None,
        weight_hr: ArrayLike | None = None,
        *,
        peepholes: ArrayLike | None = None,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        output_activation: str = "tanh",
        clip: float | None = None,
        cell_clip: float | None = None,
        proj_clip: float | None = None,
        reverse: bool = False,
        bidirectional: bool = False,
    ) -> None:
        given = _Weights(reverse, bidirectional)
        if proj_clip is not None and weight_hr is None:
            raise mismatch("proj_clip", "a projection in weight_hr to clip", None)
        options: dict[str, Any] = {
            "clip": arguments.optional_positive("clip", clip),
            "cell_clip": arguments.optional_positive("cell_clip", cell_clip),
            "projection_clip": arguments.optional_positive("proj_clip", proj_clip),
            "activation": _activation("activation", activation),
            "gate_activation": _activation("gate_activation", gate_activation),
            "output_activation": _activation("output_activation", output_activation),
        }
        width = given.take("weight_hh", weight_hh, "4 * hidden", "hidden")[0].shape[1]
        projections = given.take("weight_hr", weight_hr, width, "hidden", optional=True)
        units = width if weight_hr is None else projections[0].shape[1]

        def cell(
            products: tuple[linear.Dense, ...], projection: np.ndarray | None, rows: np.ndarray | None
        ) -> cells.LSTM:
            constants = {} if rows is None else {f"peephole_{gate}": row for gate, row in zip("ifo", rows, strict=True)}
            dense = None if projection is None else linear.Dense(projection)
            return cells.LSTM(products[0], products[1], constants=constants, projection=dense, **options)

        products = given.products("ifgo", (weight_ih, weight_hh, bias_ih, bias_hh), units)
        rows = given.take("peepholes", peepholes, 3, units, optional=True)
        super().__init__(map(cell, products, projections, rows), given.backwards)


class Sequential(Model):
    """Layers that feed each other. Their states are stacked in h0 and c0, as in PyTorch, if they are equally wide."""

    def __init__(self, *layers: "_Layer | Sequential") -> None:
        self._layers: list[_Layer] = []
        for layer in layers:
            if not isinstance(layer, _Layer | Sequential):
                raise mismatch("an argument of Sequential", "a layer from tvm_rnn.layers", type(layer).__name__)
            self._layers += layer._layers if isinstance(layer, Sequential) else [layer]
        if not self._layers:
            raise mismatch("Sequential", "at least one layer", "none")
        for index, (before, layer) in enumerate(zip(self._layers, self._layers[1:], strict=False), 1):
            if layer._input_width != before._output_width:
                raise mismatch(
                    f"the input width of {self._name(index)}", before._output_width, layer._input_width or "ids"
                )

    def _name(self, index: int) -> str:
        return f"{type(self._layers[index]).__name__.lower()}{index}"

    def _states(self) -> dict[tuple[str, str], dict[int, tuple[int, int]]]:
        """By (vector, suffix of its tensors' names): the directions and width of each layer that has a share."""
        states: dict[tuple[str, str], dict[int, tuple[int, int]]] = {}
        for vector in "hc":
            shares = {
                index: (len(layer._layer.cells), layer._layer.cells[0].state[vector])
                for index, layer in enumerate(self._layers)
                if isinstance(layer, _RecurrentLayer) and vector in layer._layer.cells[0].state
            }
            stacked = len({width for _, width in shares.values()}) == 1
            for index, share in shares.items():
                states.setdefault((vector, "" if stacked else f"_{index}"), {})[index] = share
        return states

    def trace(self, shapes: Shapes) -> Graph:
        graph, states, width = Graph(shapes), self._states(), self._layers[0]._input_width
        declared: dict[str, list[int | str]] = {"x": ["steps", "batch", width] if width else ["steps", "batch"]}
        for (vector, suffix), shares in states.items():
            counts, widths = zip(*shares.values(), strict=True)
            declared[f"{vector}0{suffix}"] = [sum(counts), "batch", widths[0]]
        sizes = graph.declare(declared | ({"lengths": ["batch"]} if states else {}))
        x = graph.input("x", sizes["x"], "float32" if width else "int64")
        initial = {(v, s): graph.input(f"{v}0{s}", sizes[f"{v}0{s}"], optional=True) for v, s in states}
        steps = sizes["x"][0]
        lengths = graph.input("lengths", sizes["lengths"], "int64", optional=True, fill=steps) if states else None

        with graph.body() as outputs:
            others: list[dict[str, Expr]] = [{} for _ in self._layers]
            lengths = graph.checked("lengths", "length", lengths, steps) if states else None
            for key, shares in states.items():
                start = 0
                for index, (count, _) in shares.items():
                    share = relax.op.strided_slice(initial[key], [0], [start], [start + count], assume_inbound=True)
                    others[index] |= {f"{key[0]}0": share, "lengths": lengths}
                    start += count
            results = []
            for index, layer in enumerate(self._layers):
                if states and isinstance(layer, Embedding):
                    x = _without_padding(graph, x, lengths)
                results.append(layer._apply(graph, self._name(index), x, **others[index]))
                x = results[-1]["y"]
            outputs["y"] = _without_padding(graph, x, lengths) if states and isinstance(layer, Dense) else x
            for (vector, suffix), shares in states.items():
                outputs[f"{vector}_n{suffix}"] = graph.emit(
                    relax.op.concat([results[i][f"{vector}_n"] for i in shares])
                )
        return graph


def _without_padding(graph: Graph, x: Expr, lengths: Expr) -> Expr:
    """Zeroes what lies beyond each row's length: ids, which may be anything there, and a dense layer's bias."""

    def masked(x: te.Tensor, lengths: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda *i: tirx.Select(i[0] < lengths[i[1]], x[i], tirx.const(0, x.dtype)))

    return graph.builder.emit_te(masked, x, lengths)
