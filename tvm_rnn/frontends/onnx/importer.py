"""Walks an ONNX graph. Relax converts most nodes; we add those that it lacks or does not check."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from tvm import relax
from tvm.ir import Expr
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_rnn.errors import Error
from tvm_rnn.frontends.common import refuse_unsupported
from tvm_rnn.frontends.onnx import arithmetic, folding, indexing, movement, recurrent, resize, windows
from tvm_rnn.frontends.onnx.node import Node, UnsupportedError, Value
from tvm_rnn.model.graph import Graph, UnknownShapeError, constant_value, used_variables

_OURS = {
    **movement.CONVERTERS,
    **windows.CONVERTERS,
    **dict.fromkeys(("RNN", "GRU", "LSTM"), recurrent.convert),
    "CumSum": arithmetic.cumulative_sum,
    "Einsum": arithmetic.einsum,
    "OneHot": indexing.one_hot,
    "Resize": resize.convert,
    "TopK": indexing.top_k,
}
# The converters of Relax whose shapes follow from their inputs', and which need no C library.
_RELAXS = frozenset(
    """Abs Add And ArgMax ArgMin Atan BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    CastLike Ceil Clip Concat Cos DepthToSpace Div Dropout Elu Equal Erf Exp EyeLike Floor Gelu Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GroupNormalization HardSigmoid HardSwish Hardmax Identity
    InstanceNormalization IsInf IsNaN LRN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max Mean
    Min Mish Mod Mul Neg Not Or PRelu Pow RMSNormalization Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Round Selu Shrink Sigmoid Sign Sin Softmax
    Softplus Softsign SpaceToDepth Sqrt Sub Sum Tanh ThresholdedRelu Transpose Trilu Unsqueeze Where Xor
    """.split()  # noqa: SIM905
)
_KNOWN = _RELAXS | set(_OURS) | {"Constant", "If", "Shape", "Size"}


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from all_graphs(attribute.g)


def _names(proto: onnx.NodeProto) -> tuple[str, str]:
    """A node's operator, and what to call the node."""
    operator = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
    return operator, proto.name or next(filter(None, proto.output), proto.op_type)


def _unknown_within(proto: onnx.NodeProto) -> list[tuple[str, str]]:
    bodies = (graph for attribute in proto.attribute if attribute.HasField("g") for graph in all_graphs(attribute.g))
    return [names for graph in bodies for node in graph.node if (names := _names(node))[0] not in _KNOWN]


def _silent(error: Exception) -> str:
    return "its shape is unknown while building" if isinstance(error, UnknownShapeError) else type(error).__name__


class Importer:
    def __init__(self, name: str, graph: Graph, opset: int, inputs: dict[str, Expr]) -> None:
        self._name, self._graph, self._opset = name, graph, opset
        self._values: dict[str, Value] = dict(inputs)
        self._relax = onnx_frontend.ONNXGraphImporter({}, {})
        self._relax.bb = graph.builder
        self._unsupported: list[tuple[str, str]] = []
        self._failures: list[Exception] = []
        self._read: set[str] = set()  # the tensors that something uses

    def run(self, top: onnx.GraphProto) -> list[Expr]:
        for graph in all_graphs(top):
            self._read.update((output.name for output in graph.output), *(node.input for node in graph.node))
        results = self._walk(top)
        refuse_unsupported(self._name, self._unsupported)  # the better explanation of any other failure
        if self._failures:
            raise self._failures[0]
        return [Node.tensor_of(self._graph, result) for result in results]

    def _walk(self, graph: onnx.GraphProto) -> list[Value]:
        """Goes on after a failure, to find every unsupported operator."""
        self._values.update((tensor.name, onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer)
        for proto in graph.node:
            operator, label = _names(proto)
            if self._lacks(proto.input):
                self._unsupported += [(operator, label)] * (operator not in _KNOWN) + _unknown_within(proto)
                continue
            try:
                self._convert(operator, Node(self._graph, proto, label, [self._value(name) for name in proto.input]))
            except UnsupportedError as error:
                self._unsupported += [(f"{operator} {error}".strip(), label), *_unknown_within(proto)]
            except Error as error:
                self._failures.append(error)
            except Exception as error:
                reason = str(error).strip().rstrip(".") or _silent(error)
                self._failures.append(ValueError(f"{operator} node {label!r}: {reason}"))
                self._failures[-1].__cause__ = error
        names = [output.name for output in graph.output]
        return [] if self._lacks(names) else [self._value(name) for name in names]

    def _lacks(self, names: Iterable[str]) -> bool:
        """Whether an earlier failure may have left one of these tensors undefined."""
        return bool(self._unsupported or self._failures) and any(name and name not in self._values for name in names)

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
        """Relax gives stand-ins for further outputs, and overlooks the forms that are refused here."""
        if any(name in self._read for name in node.proto.output[1:] if name):
            raise UnsupportedError("with more than one output")
        if node.attributes.get("fmod"):
            raise UnsupportedError("with fmod")
        if not (node.attributes.get("detect_negative", 1) and node.attributes.get("detect_positive", 1)):
            raise UnsupportedError("for one sign")
        if node.proto.op_type == "RMSNormalization" and len(node.shape(1)) != 1:
            raise UnsupportedError("over several axes")
        if "Normalization" in node.proto.op_type and str(node.tensor(0).ty.dtype) == "float16":
            raise UnsupportedError("in float16")
        if node.attributes.get("training_mode") or (node.proto.op_type == "Dropout" and np.any(node.given(2))):
            raise UnsupportedError("in training mode")
        inputs = onnx_frontend.onnx_input(arithmetic.operands(node))
        attributes = self._relax._parse_attr(node.proto.attribute)
        attributes["tvm_custom"] = {"name": node.label, "num_outputs": len(node.proto.output)}
        result = self._relax._convert_operator(node.proto.op_type, inputs, attributes, self._opset)
        if isinstance(result, relax.Tuple):
            return [result.fields[0]]
        return [self._graph.emit(result)[0] if isinstance(result.ty, relax.TupleType) else result]

    def _named(self, result: Expr, label: str) -> Value:
        """Binds a result, and lends the node's name to the products that it is made of."""
        if (known := constant_value(result)) is not None:
            return known
        result = self._graph.builder.normalize(result)
        variable = result if isinstance(result, relax.Var) else self._graph.emit(result)
        for part in (variable, *used_variables(result)):
            self._graph.labels.setdefault(part, label)
        return self._graph.respelled(variable)
