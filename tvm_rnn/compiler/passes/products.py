"""Hands products with constant weights, and lookups in constant tables, to our own kernels."""

from dataclasses import replace

import numpy as np

from tvm_rnn.compiler.passes.rewriting import count_uses, rewrite
from tvm_rnn.model import products, shaping
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.tensor import Node, Tensor
from tvm_rnn.ops.elementwise import Map
from tvm_rnn.ops.linear import Linear, Lookup
from tvm_rnn.ops.movement import Gather
from tvm_rnn.ops.reductions import MatMul


def _matrix(x: Tensor) -> np.ndarray | None:
    array = x.array
    if array is None or array.dtype != np.float32 or array.ndim < 2 or not array.size:
        return None
    return array.reshape(array.shape[-2:]) if set(array.shape[:-2]) <= {1} else None


def _as_layer(node: Node) -> Tensor | None:
    if node.op == Gather(0) and len(node.operands) == 2:
        table, ids = node.operands
        matrix = _matrix(table) if table.ndim == 2 else None
        return None if matrix is None else products.lookup(ids, Lookup(matrix))
    if not isinstance(node.op, MatMul):
        return None
    (a, b), shape = node.operands, node.results[0].shape
    if (matrix := _matrix(b)) is not None:
        return shaping.reshape(products.linear(a, Linear(matrix.T)), shape)
    if (matrix := _matrix(a)) is not None:
        columns = products.linear(shaping.move_axis(b, -1, -2), Linear(matrix))
        return shaping.reshape(shaping.move_axis(columns, -1, -2), shape)
    return None


def to_layers(graph: Graph) -> None:
    rewrite(graph, _as_layer)


def absorb_biases(graph: Graph) -> None:
    uses = count_uses(graph)

    def rule(node: Node) -> Tensor | None:
        for x, bias in (node.operands, node.operands[::-1]) if node.op == Map("add") else ():
            layer, array = x.node, bias.array
            if not (layer and isinstance(layer.op, Linear) and layer.op.bias is None and array is not None):
                continue
            is_per_output = 0 < array.ndim <= x.ndim and array.size == array.shape[-1] == len(layer.op.weight)
            if is_per_output and uses[x] == 1 and layer in graph.current.nodes:
                with graph.labelled(*layer.label):
                    return products.linear(layer.operands[0], replace(layer.op, bias=array.ravel()))
        return None

    rewrite(graph, rule)
