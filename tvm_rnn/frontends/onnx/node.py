"""One ONNX node, with the values of its inputs."""

from typing import Any, TypeAlias

import numpy as np
import onnx
from tvm import relax
from tvm.ir import Expr

from tvm_rnn.model.graph import Dim, Graph, UnknownShapeError, shape_of, simplified

# An array is known while building. One of objects holds sizes that are written in terms of free dimensions.
Value: TypeAlias = np.ndarray | Expr


class UnsupportedError(Exception):
    """A node cannot be compiled. The message, if any, says which form of its operator this is."""


class Node:
    def __init__(self, graph: Graph, proto: onnx.NodeProto, label: str, inputs: list[Any]) -> None:
        self.graph, self.proto, self.label, self.inputs = graph, proto, label, inputs
        self.attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in proto.attribute}

    @staticmethod
    def tensor_of(graph: Graph, value: Value) -> Expr:
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype == object:
            return graph.reshape(relax.op.shape_to_tensor(relax.ShapeExpr(value.ravel().tolist())), value.shape)
        return relax.const(np.array(value, order="C"), str(value.dtype))

    def given(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def tensor(self, position: int) -> Any:
        return None if self.given(position) is None else self.tensor_of(self.graph, self.inputs[position])

    def cast(self, position: int, dtype: str) -> Expr:
        value = self.inputs[position]
        if isinstance(value, np.ndarray) and value.dtype != object:
            return self.tensor_of(self.graph, value.astype(dtype))
        return self.graph.emit(relax.op.astype(self.tensor(position), dtype))

    def text(self, attribute: str, default: str) -> str:
        return str(self.attributes.get(attribute, b"").decode() or default)

    def shape(self, position: int) -> list[Dim]:
        value = self.inputs[position]
        return list(value.shape) if isinstance(value, np.ndarray) else shape_of(value)

    def sizes(self, position: int, attribute: str = "") -> Any:
        """A list of integers that is known while building: an input, or the attribute that it used to be."""
        value = self.attributes.get(attribute, self.given(position))
        if value is not None and not isinstance(value, np.ndarray | list):
            raise UnknownShapeError("a shape depends on the inputs' values")
        return None if value is None else [simplified(size) for size in np.ravel(value).tolist()]

    def constant(self, position: int, role: str) -> Any:
        value = self.given(position)
        if value is not None and (not isinstance(value, np.ndarray) or value.dtype == object):
            raise UnsupportedError(f"with {role} that are not constant")
        return value
