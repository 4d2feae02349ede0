"""Operators of ncnn, Caffe, Paddle and TFLite, which take their tensors exactly as those frameworks store them."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tvm import relax
from tvm.ir import Expr

from tvm_rnn import arguments, conventions
from tvm_rnn.errors import mismatch
from tvm_rnn.graph import Graph, Model, Shapes, shape_of
from tvm_rnn.ops import cells
from tvm_rnn.ops.activations import Activation
from tvm_rnn.ops.linear import Dense, Embedding
from tvm_rnn.ops.recurrent import Recurrent

__all__ = ["CaffeRNN", "Embed", "NcnnLegacyRNN", "PaddleGRU", "PaddleGRUUnit", "TFLiteGRUCell", "TFLiteGRUSequence"]


def _inputs(graph: Graph, **declared: list[int | str]) -> list[Expr]:
    return [graph.input(name, shape) for name, shape in graph.declare(declared).items()]


def _rows(graph: Graph, *vectors: Expr) -> Expr:
    """One direction's vectors side by side, with a row for each step of each sequence."""
    matrices = [graph.reshape(vector, [math.prod(shape_of(vector)[:-1]), shape_of(vector)[-1]]) for vector in vectors]
    return graph.emit(relax.op.concat(matrices, axis=1))


class Embed(Model):
    """ncnn's Embed: ids -> output. Ids outside the table clamp to it."""

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None) -> None:
        table = arguments.weights("weight", weight, ["V", "E"])
        self._embedding = Embedding(table, arguments.optional_weights("bias", bias, table.shape[1:]))

    def trace(self, shapes: Shapes) -> Graph:
        graph = Graph(shapes)
        ids = graph.input("ids", graph.declare({"ids": ["count"]})["ids"], "int64")
        with graph.body() as outputs:
            outputs["output"] = conventions.clamped_embedding(graph, "embed", self._embedding, ids)
        return graph


class CaffeRNN(Model):
    """Caffe's RNN: x, cont -> output."""

    def __init__(
        self, weight_xh: ArrayLike, weight_hh: ArrayLike, weight_ho: ArrayLike, bias_h: ArrayLike, bias_o: ArrayLike
    ) -> None:
        xh = arguments.weights("weight_xh", weight_xh, ["H", "I"])
        units = len(xh)
        ho = arguments.weights("weight_ho", weight_ho, [units, units])
        biases = arguments.weights("bias_h", bias_h, [units]), arguments.weights("bias_o", bias_o, [units])
        self._cell, self._output = self._convert(weight_hh, xh, ho, *biases)

    def _convert(self, hh: ArrayLike, xh: np.ndarray, ho: np.ndarray, *biases: np.ndarray) -> tuple[cells.RNN, Dense]:
        hidden = Dense(arguments.weights("weight_hh", hh, ho.shape))
        return cells.RNN(Dense(xh, biases[0]), hidden), Dense(ho, biases[1])

    def _keep(self, graph: Graph, cont: Expr) -> Expr:
        return cont

    def trace(self, shapes: Shapes) -> Graph:
        graph = Graph(shapes)
        x, cont = _inputs(graph, x=["steps", self._cell.input_width], cont=["steps"])
        with graph.body() as outputs:
            outputs["output"] = conventions.caffe_rnn(
                graph, "rnn", self._cell, self._output, x, self._keep(graph, cont)
            )
        return graph


class NcnnLegacyRNN(CaffeRNN):
    """The RNN of ncnn before 2021, which imitates Caffe's incorrectly: x, cont -> output. `weight_hh` is [H, I]."""

    def _convert(self, hh: ArrayLike, xh: np.ndarray, ho: np.ndarray, *biases: np.ndarray) -> tuple[cells.RNN, Dense]:
        return conventions.legacy_rnn_weights(arguments.weights("weight_hh", hh, xh.shape), xh, ho, *biases)

    def _keep(self, graph: Graph, cont: Expr) -> Expr:
        return conventions.legacy_cont(graph, cont)


class _PaddleModel(Model):
    _ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")  # in the order of their codes

    def __init__(
        self, weight: ArrayLike, bias: ArrayLike | None, activation: Any, gate_activation: Any, origin_mode: Any
    ) -> None:
        stored = arguments.weights("weight", weight, ["H", "3 * H"])
        units = len(stored)
        if stored.shape[1] != 3 * units:
            raise mismatch("the shape of weight", [units, 3 * units], list(stored.shape))
        # Despite its shape, the weight is two matrices, one after the other.
        gates, candidate = np.split(stored.ravel(), [2 * units * units])
        matrix = np.concatenate([gates.reshape(units, -1).T, candidate.reshape(units, units).T])
        offsets = arguments.optional_weights("bias", bias, [1, 3 * units])
        self._cell = cells.GRU(
            None,
            Dense(matrix, None if offsets is None else offsets[0]),
            activation=self._activation("activation", activation),
            gate_activation=self._activation("gate_activation", gate_activation),
            reset_after=False,
            z_keeps_state=arguments.flag("origin_mode", origin_mode),
        )

    def _activation(self, name: str, value: Any) -> Activation:
        value = arguments.option(name, value, (*self._ACTIVATIONS, *range(len(self._ACTIVATIONS))))
        return Activation(self._ACTIVATIONS[value] if isinstance(value, int) else value)

    def _run(self, graph: Graph, backwards: bool, x: Expr, **others: Expr) -> list[Expr]:
        """The hidden state, the gates and the reset state, with a row for each row of x."""
        vectors = "h", "z", "r", "n", "reset_h"
        h, *gates, reset = map(
            graph.recurrent("gru", Recurrent((self._cell,), (backwards,)), x, vectors, **others).get, vectors
        )
        return [_rows(graph, h), _rows(graph, *gates), _rows(graph, reset)]


class PaddleGRUUnit(_PaddleModel):
    """Paddle's gru_unit: input, hidden_prev -> hidden, gate, reset_hidden_prev."""

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        activation: int | str = 2,
        gate_activation: int | str = 1,
        origin_mode: bool = False,
    ) -> None:
        super().__init__(weight, bias, activation, gate_activation, origin_mode)

    def trace(self, shapes: Shapes) -> Graph:
        graph, units = Graph(shapes), self._cell.units
        x, previous = _inputs(graph, input=["batch", 3 * units], hidden_prev=["batch", units])
        with graph.body() as outputs:
            results = self._run(graph, False, graph.reshape(x, [1, *shape_of(x)]), h0=previous)
            outputs.update(zip(("hidden", "gate", "reset_hidden_prev"), results, strict=True))
        return graph


class PaddleGRU(_PaddleModel):
    """Paddle's gru over packed sequences: input, lod, h0 -> hidden and the three batch outputs."""

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        activation: int | str = "tanh",
        gate_activation: int | str = "sigmoid",
        is_reverse: bool = False,
        origin_mode: bool = False,
    ) -> None:
        super().__init__(weight, bias, activation, gate_activation, origin_mode)
        self._backwards = arguments.flag("is_reverse", is_reverse)

    def trace(self, shapes: Shapes) -> Graph:
        graph, units = Graph(shapes), self._cell.units
        sizes = graph.declare({"input": ["rows", 3 * units], "lod": ["offsets"], "h0": ["sequences", units]})
        if not isinstance(graph.dims.pop("sequences"), int):
            sizes["h0"][0] = sizes["lod"][0] - 1
        x, lod = graph.input("input", sizes["input"]), graph.input("lod", sizes["lod"], "int64")
        initial, rows = graph.input("h0", sizes["h0"], optional=True), sizes["input"][0]
        with graph.body() as outputs:
            offsets = graph.checked("lod", "offsets", lod, rows)
            outputs["hidden"], gates, reset = self._run(graph, self._backwards, x, h0=initial, offsets=offsets)
            order = graph.step_order(offsets, rows, self._backwards)
            for name, result in {"gate": gates, "reset_hidden_prev": reset, "hidden": outputs["hidden"]}.items():
                outputs[f"batch_{name}"] = graph.emit(relax.op.take(result, order, axis=0))
        return graph


class _TFLiteModel(Model):
    def __init__(
        self, gate_weight: ArrayLike, gate_bias: ArrayLike, candidate_weight: ArrayLike, candidate_bias: ArrayLike
    ) -> None:
        candidate = arguments.weights("candidate_weight", candidate_weight, ["H", "I + H"])
        units, columns = candidate.shape
        if columns <= units:
            raise mismatch("the shape of candidate_weight", f"[{units}, I + {units}]", list(candidate.shape))
        gates = arguments.weights("gate_weight", gate_weight, [2 * units, columns])
        biases = (
            arguments.weights("gate_bias", gate_bias, [2 * units]),
            arguments.weights("candidate_bias", candidate_bias, [units]),
        )
        self._cell = conventions.tflite_gru(gates, biases[0], candidate, biases[1])


class TFLiteGRUCell(_TFLiteModel):
    """TFLite's GRU cell: input, state -> output, state, and its scratch buffers activation and concat."""

    def trace(self, shapes: Shapes) -> Graph:
        graph = Graph(shapes)
        x, state = _inputs(graph, input=["batch", self._cell.input_width], state=["batch", self._cell.units])
        with graph.body() as outputs:
            step = graph.reshape(x, [1, *shape_of(x)])
            result = graph.recurrent("gru", Recurrent((self._cell,)), step, ("h", "r", "z", "reset_h"), h0=state)
            outputs["output"], outputs["state"] = _rows(graph, result["h"]), _rows(graph, result["h_n"])
            outputs["activation"], outputs["concat"] = (
                _rows(graph, result["r"], result["z"]),
                _rows(graph, x, result["reset_h"]),
            )
        return graph


class TFLiteGRUSequence(_TFLiteModel):
    """TFLite's UNIDIRECTIONAL_SEQUENCE_GRU: input, state -> output, state."""

    def trace(self, shapes: Shapes) -> Graph:
        graph = Graph(shapes)
        x, state = _inputs(graph, input=["steps", "batch", self._cell.input_width], state=["batch", self._cell.units])
        with graph.body() as outputs:
            result = graph.recurrent("gru", Recurrent((self._cell,)), x, h0=state)
            outputs["output"] = graph.reshape(result["h"], [*shape_of(x)[:2], self._cell.units])
            outputs["state"] = _rows(graph, result["h_n"])
        return graph
