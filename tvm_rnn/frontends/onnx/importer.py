"""Walks an ONNX graph. Relax converts most nodes; we add those that it lacks or does not check."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from tvm import relax
from tvm.ir import Expr
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_rnn.errors import Error
from tvm_rnn.frontends.common import refuse_unsupported
from tvm_rnn.frontends.onnx import folding, movement, recurrent
from tvm_rnn.frontends.onnx.node import Node, UnsupportedError, Value
from tvm_rnn.graph import Graph, constant_value, used_variables

_OURS = {**movement.CONVERTERS, "RNN": recurrent.convert, "GRU": recurrent.convert, "LSTM": recurrent.convert}
# The converters of Relax whose shapes follow from their inputs', and which need no C library.
_RELAXS = frozenset(
    """Abs Add And ArgMax ArgMin Atan AveragePool BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast CastLike Ceil Clip Concat Conv ConvTranspose Cos CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp
    EyeLike Flatten Floor Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual
    GroupNormalization HardSigmoid HardSwish Hardmax Identity InstanceNormalization IsInf IsNaN LRN LayerNormalization
    LeakyRelu Less LessOrEqual Log LogSoftmax LpPool MatMul Max MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul
    Neg Not OneHot Or PRelu Pad Pow RMSNormalization Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Resize Round Selu Shrink Sigmoid Sign Sin Softmax
    Softplus Softsign SpaceToDepth Split Sqrt Sub Sum Tanh ThresholdedRelu Tile Transpose Trilu Unsqueeze Where Xor
    """.split()  # noqa: SIM905
)
_KNOWN = _RELAXS | set(_OURS) | {"Constant", "If", "Shape", "Size"}


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from all_graphs(attribute.g)


class Importer:
    def __init__(self, name: str, graph: Graph, opset: int, inputs: dict[str, Expr]) -> None:
        self._name, self._graph, self._opset = name, graph, opset
        self._values: dict[str, Value] = dict(inputs)
        self._relax = onnx_frontend.ONNXGraphImporter({}, {})
        self._relax.bb = graph.builder
        self._unsupported: list[tuple[str, str]] = []

    def run(self, top: onnx.GraphProto) -> list[Expr]:
        try:
            results = self._walk(top)
        finally:  # an unsupported operator is the better explanation of any other failure
            refuse_unsupported(self._name, self._unsupported)
        return [Node.tensor_of(self._graph, result) for result in results]

    def _walk(self, graph: onnx.GraphProto) -> list[Value]:
        self._values.update((tensor.name, onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer)
        for proto in graph.node:
            label = proto.name or next(filter(None, proto.output), proto.op_type)
            operator = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
            if self._unsupported and any(name and name not in self._values for name in proto.input):
                self._unsupported += [] if operator in _KNOWN else [(operator, label)]
                continue
            try:
                self._convert(operator, Node(self._graph, proto, label, [self._value(name) for name in proto.input]))
            except UnsupportedError as error:
                self._unsupported.append((f"{operator} {error}".strip(), label))
            except Error:
                raise
            except Exception as error:
                raise ValueError(f"{operator} node {label!r}: {str(error).strip() or type(error).__name__}") from error
        return [self._value(output.name) for output in graph.output]

    def _value(self, name: str) -> Any:
        if name and name not in self._values:
            raise Error(f"{self._name} uses the tensor {name!r}, which nothing defines")
        return self._values[name] if name else None

    def _convert(self, operator: str, node: Node) -> None:
        if operator == "If":
            results = self._walk(node.attributes["then_branch" if self._condition(node) else "else_branch"])
        elif (folded := folding.fold(operator, node, self._opset)) is not None:
            results = folded
        elif operator not in _KNOWN:
            raise UnsupportedError
        else:
            results = _OURS[operator](node) if operator in _OURS else self._with_relax(node)
        for name, result in zip(node.proto.output, results, strict=False):
            self._values[name] = result if isinstance(result, np.ndarray) else self._named(result, node.label)

    def _condition(self, node: Node) -> bool:
        condition = node.inputs[0]
        if not isinstance(condition, np.ndarray):
            raise UnsupportedError("with a condition that depends on the inputs' values")
        if condition.dtype == object:
            raise ValueError("its condition depends on a free dimension")
        return bool(condition.item())

    def _with_relax(self, node: Node) -> list[Expr]:
        if node.proto.op_type == "Mod" and node.attributes.get("fmod"):
            raise UnsupportedError("with fmod")
        inputs = onnx_frontend.onnx_input(
            None if value is None else node.tensor_of(self._graph, value) for value in node.inputs
        )
        attributes = self._relax._parse_attr(node.proto.attribute)
        attributes["tvm_custom"] = {"name": node.label, "num_outputs": len(node.proto.output)}
        result = self._relax._convert_operator(node.proto.op_type, inputs, attributes, self._opset)
        if isinstance(result, relax.Tuple):
            return list(result.fields)
        if isinstance(result.ty, relax.TupleType):
            result = self._graph.emit(result)
            return [result[index] for index in range(len(result.ty.fields))]
        return [result]

    def _named(self, result: Expr, label: str) -> Value:
        """Binds a result, and lends the node's name to the products that it is made of."""
        if (known := constant_value(result)) is not None:
            return known
        result = self._graph.builder.normalize(result)
        variable = result if isinstance(result, relax.Var) else self._graph.emit(result)
        for part in (variable, *used_variables(result)):
            self._graph.labels.setdefault(part, label)
        return variable
