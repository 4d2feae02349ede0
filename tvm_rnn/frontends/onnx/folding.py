"""Evaluates nodes whose inputs are known while building.

onnxslim folds most of them. This is for the rest: arithmetic on free dimensions, and the branches of an If.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from tvm import tirx

from tvm_rnn import limits
from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.onnx.node import Node
from tvm_rnn.model.graph import Dim, simplified, wide


def _is_equal(a: Dim, b: Dim) -> Any:
    difference = simplified(a - b)
    if isinstance(difference, int):
        return difference == 0
    # Exports compare shapes with -1, which no size equals.
    return (
        False
        if any(isinstance(side, int) and side < 0 for side in (a, b))
        else tirx.EQ(difference, tirx.const(0, "int64"))
    )


def _choose(condition: Any, yes: Dim, no: Dim) -> Dim:
    return (
        (yes if condition else no)
        if isinstance(condition, bool | int)
        else tirx.Select(condition, *map(wide, (yes, no)))
    )


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": lambda a, b: tirx.truncdiv(wide(a), wide(b)),
    "Mod": operator.mod,
    "Min": lambda a, b: tirx.min(wide(a), wide(b)),
    "Max": lambda a, b: tirx.max(wide(a), wide(b)),
    "Equal": _is_equal,
    "Where": _choose,
}
# These only move the elements of their first input (of all inputs, for Concat), so they can move positions instead.
_MOVING = {
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def fold(name: str, node: Node, opset: int) -> list[np.ndarray] | None:
    if name == "Shape":
        return [_array(node.shape(0)[node.attributes.get("start", 0) : node.attributes.get("end")])]
    if name == "Size":
        return [_array([math.prod(node.shape(0))]).reshape(())]
    inputs = [value for value in node.inputs if value is not None]
    if not all(isinstance(value, np.ndarray) for value in inputs) or name in _RANDOM or not onnx.defs.has(name):
        return None
    symbolic = [value.dtype == object for value in inputs]
    if name in ("Div", "Mod") and inputs[1].dtype.kind in "iu" and not inputs[1].all():
        raise mismatch(node.proto.input[1], "a divisor that is not zero", 0)
    if not any(symbolic):
        if name in ("ConstantOfShape", "Expand"):
            limits.check(f"the elements of {node.label!r}", math.prod(inputs[-1].tolist()), limits.TENSOR_ELEMENTS)
        return evaluate(node, node.inputs, opset)
    if name == "Cast" and node.attributes["to"] in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
        return inputs
    if name == "ReduceProd" and inputs[0].ndim == 1:
        return [_array([math.prod(inputs[0].tolist())]).reshape([1] * node.attributes.get("keepdims", 1))]
    if name in _ELEMENTWISE and all(value.dtype.kind in "Oib" for value in inputs):
        parts = np.broadcast_arrays(*inputs)
        results = [
            _ELEMENTWISE[name](*values) for values in zip(*(part.ravel().tolist() for part in parts), strict=True)
        ]
        return [_array(results).reshape(parts[0].shape)]
    moved = len(inputs) if name == "Concat" else 1
    if name in _MOVING and not any(symbolic[moved:]):
        pool: list[Any] = []
        positions = []
        for value in inputs[:moved]:
            positions.append(np.arange(value.size).reshape(value.shape) + len(pool))
            pool += value.ravel().tolist()
        results = evaluate(node, positions + node.inputs[moved:], opset)
        return [_array([pool[position] for position in result.ravel()]).reshape(result.shape) for result in results]
    return None


def evaluate(node: Node, inputs: list[Any], opset: int) -> list[np.ndarray]:
    names = [f"input{position}" if value is not None else "" for position, value in enumerate(inputs)]
    proto = onnx.helper.make_node(node.proto.op_type, names, [f"output{i}" for i in range(len(node.proto.output))])
    proto.attribute.extend(node.proto.attribute)
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph(
        [proto], "fold", [untyped(name) for name in names if name], list(map(untyped, proto.output))
    )
    feeds = {name: value for name, value in zip(names, inputs, strict=True) if name}
    with np.errstate(over="ignore"):  # integers wrap, as they do in a kernel
        return [np.asarray(result) for result in ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)]


def _array(sizes: list[Any]) -> np.ndarray:
    sizes = list(map(simplified, sizes))
    if all(isinstance(size, int) for size in sizes):
        return np.array(sizes, bool if sizes and isinstance(sizes[0], bool) else np.int64)
    array = np.empty(len(sizes), object)
    for position, size in enumerate(sizes):
        array[position] = size
    return array
