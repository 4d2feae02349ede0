"""Multiplies a quantised model's integers as real numbers, where it only wants the result as one.

Such a product then reaches our own kernels. Any other stays in int32, and is exact.
"""

from tvm_rnn.compiler.passes.rewriting import rewrite
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.tensor import Node, Tensor
from tvm_rnn.ops.elementwise import Cast, Map
from tvm_rnn.ops.movement import Transpose
from tvm_rnn.ops.reductions import MatMul
from tvm_rnn.ops.windows import Convolve

_MOST_BETWEEN = 2  # a convolution's change of layout, and a bias


def to_reals(graph: Graph) -> None:
    def rule(node: Node) -> Tensor | None:
        return _real(node.operands[0], _MOST_BETWEEN) if node.op == Cast(dtype="float32") else None

    if graph.is_quantised:
        rewrite(graph, rule)


def _real(x: Tensor, between: int) -> Tensor | None:
    """x in float32, if it is a product with constant weights, or at most `between` nodes after one."""
    if x.dtype != "int32" or not (node := x.node):
        return None
    if isinstance(node.op, MatMul | Convolve) and any(operand.array is not None for operand in node.operands):
        reals: list[Tensor | None] = [None] * len(node.operands)
    elif between and (isinstance(node.op, Transpose) or node.op == Map("add")):
        if not any(reals := [_real(operand, between - 1) for operand in node.operands]):
            return None
    else:
        return None
    with x.graph.labelled(*node.label):
        operands = [real or x.graph.cast(own, "float32") for real, own in zip(reals, node.operands, strict=True)]
        return x.graph.apply(node.op, operands, x.shape)
