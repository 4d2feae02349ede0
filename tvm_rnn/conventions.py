"""Conversions from each framework's weights to our cells, shared by `compat` and the model readers."""

import numpy as np
from tvm import relax, te, tirx
from tvm.ir import Expr

from tvm_rnn.errors import mismatch
from tvm_rnn.graph import Graph, shape_of
from tvm_rnn.ops import cells
from tvm_rnn.ops.linear import Dense, Embedding
from tvm_rnn.ops.recurrent import Recurrent


def in_our_order(order: str, weight: np.ndarray, bias: np.ndarray | None = None) -> Dense:
    """A product whose blocks of rows are the gates in `order`, such as PyTorch's "rzn" or ONNX's "iofg"."""
    ours = {1: order, 3: "zrn", 4: "ifgo"}[len(order)]

    def reordered(array: np.ndarray) -> np.ndarray:
        blocks = np.split(array, len(order))
        return np.concatenate([blocks[order.index(gate)] for gate in ours])

    return Dense(reordered(weight), None if bias is None else reordered(bias))


def tflite_gru(
    gate_weight: np.ndarray, gate_bias: np.ndarray, candidate_weight: np.ndarray, candidate_bias: np.ndarray
) -> cells.GRU:
    weight, width = np.concatenate([gate_weight, candidate_weight]), len(candidate_bias)
    bias = np.concatenate([gate_bias, candidate_bias])
    return cells.GRU(
        in_our_order("rzn", weight[:, :-width], bias), in_our_order("rzn", weight[:, -width:]), reset_after=False
    )


def clamped_embedding(graph: Graph, name: str, embedding: Embedding, ids: Expr) -> Expr:
    """ncnn's rule: an id outside the table means its nearer end."""

    def clamp(ids: te.Tensor) -> te.Tensor:
        return te.compute(ids.shape, lambda *i: tirx.min(tirx.max(ids[i], 0), len(embedding.table) - 1), "clamped")

    return graph.embedding(name, embedding, graph.builder.emit_te(clamp, ids))


def caffe_rnn(graph: Graph, name: str, cell: cells.RNN, output: Dense, x: Expr, cont: Expr) -> Expr:
    """x is [steps, inputs], and `cont` scales the state before each step."""
    steps, width = shape_of(x)
    hidden = graph.recurrent(name, Recurrent((cell,)), graph.reshape(x, [steps, 1, width]), keep=cont)["h"]
    return graph.emit(relax.op.tanh(graph.dense(f"{name}_output", output, graph.reshape(hidden, [steps, cell.units]))))


def legacy_rnn_weights(
    weight_hh: np.ndarray, weight_xh: np.ndarray, weight_ho: np.ndarray, bias_h: np.ndarray, bias_o: np.ndarray
) -> tuple[cells.RNN, Dense]:
    """Caffe's weights for what ncnn's old layer computed: each unit recurs on itself, and only I units are read."""
    units, inputs = weight_xh.shape
    if inputs > units:
        raise mismatch(
            "the input width of weight_xh",
            f"at most the hidden width {units}, as ncnn's old RNN reads out of bounds beyond it",
            inputs,
        )
    recurrent = np.diag(weight_hh.sum(axis=1, dtype=np.float64)).astype(np.float32)
    output = np.where(np.arange(units) < inputs, weight_ho, np.float32(0))
    return cells.RNN(Dense(weight_xh, bias_h), Dense(recurrent)), Dense(output, bias_o)


def legacy_cont(graph: Graph, cont: Expr) -> Expr:
    """ncnn's old layer continues at any value but zero, and does not scale."""

    def binary(cont: te.Tensor) -> te.Tensor:
        return te.compute(cont.shape, lambda *i: tirx.Select(tirx.abs(cont[i]) <= 0, 0.0, 1.0), "binary")

    return graph.builder.emit_te(binary, cont)
