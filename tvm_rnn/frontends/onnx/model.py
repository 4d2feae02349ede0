"""Loads an ONNX file, and simplifies it for given shapes."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tvm_rnn import limits
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.frontends.common import read_bytes
from tvm_rnn.frontends.onnx.importer import Importer, all_graphs
from tvm_rnn.model.graph import Graph, Model, Shapes

_OLDEST_OPSET = 11  # Relax's converters assume at least this one


def read(path: Path) -> "OnnxModel":
    try:
        proto = onnx.load_model_from_string(read_bytes(path))
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        raise Error(f"{path}: expected an ONNX model, found a file that is truncated or of another kind")
    limits.check(f"the nodes in {path}", sum(len(graph.node) for graph in all_graphs(proto.graph)), limits.NODES)
    files: dict[Path, bytes] = {}
    for tensor in _tensors(proto.graph):
        limits.check(f"the elements of {tensor.name!r}", math.prod(tensor.dims), limits.TENSOR_ELEMENTS)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _load_external(tensor, path.parent, files)
    return OnnxModel(path.name, proto)


def _tensors(top: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for graph in all_graphs(top):
        yield from graph.initializer
        yield from (attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t"))


def _load_external(tensor: onnx.TensorProto, folder: Path, files: dict[Path, bytes]) -> None:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    path, numbers = folder / fields.get("location", ""), (fields.get("offset", "0"), fields.get("length", "0"))
    if not all(number.isdecimal() for number in numbers):
        raise mismatch(f"the offset and length of {tensor.name!r}", "whole numbers", numbers)
    if path not in files:
        files[path] = read_bytes(path, folder)
    start, length = map(int, numbers)
    if start + length > len(files[path]):
        raise Error(f"{path} is truncated: expected at least {start + length} bytes, found {len(files[path])}")
    tensor.raw_data = files[path][start : start + length if length else None]
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


class OnnxModel(Model):
    def __init__(self, name: str, proto: onnx.ModelProto) -> None:
        self._name, self._proto = name, proto
        weights = {tensor.name for tensor in proto.graph.initializer}  # old files list them as inputs too
        self._inputs = {value.name: value.type.tensor_type for value in proto.graph.input if value.name not in weights}

    def input_shapes(self) -> dict[str, list[int | str]]:
        return {
            name: [
                dim.dim_value if dim.dim_value > 0 else _dim_name(dim.dim_param, f"{name}_{axis}")
                for axis, dim in enumerate(kind.shape.dim)
            ]
            for name, kind in self._inputs.items()
        }

    def trace(self, shapes: Shapes) -> Graph:
        graph, declared = Graph(shapes), self.input_shapes()
        for name, kind in self._inputs.items():
            if not kind.elem_type:
                raise mismatch(f"input {name!r}", "a tensor", "another kind of value")
            if not kind.HasField("shape"):
                if name not in shapes:
                    options = f"shapes={{{name!r}: [...]}}, or --shapes {name}=..."
                    raise Error(f"input {name!r} has no shape in the file: pass {options}")
                declared[name] = list(shapes[name])
        sizes = graph.declare(declared)
        dtypes = {
            name: str(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)) for name, kind in self._inputs.items()
        }
        inputs = {name: graph.input(name, sizes[name], dtypes[name]) for name in sizes}
        proto = self._simplified(
            {name: [d if isinstance(d, int) else d.name for d in shape] for name, shape in sizes.items()}
        )
        with graph.body() as outputs:
            results = Importer(self._name, graph, _opset(proto), inputs).run(proto.graph)
            outputs.update(zip((value.name for value in self._proto.graph.output), results, strict=True))
        return graph

    def _simplified(self, sizes: dict[str, list[int | str]]) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        del proto.graph.input[:], proto.graph.value_info[:]
        proto.graph.input.extend(
            onnx.helper.make_tensor_value_info(n, self._inputs[n].elem_type, s) for n, s in sizes.items()
        )
        for output in proto.graph.output:  # exporters leave the example's sizes in them
            output.type.tensor_type.ClearField("shape")
        proto.ir_version = max(proto.ir_version, 4)
        if _opset(proto) < _OLDEST_OPSET:
            proto = onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
        for value in onnx.shape_inference.infer_shapes(proto).graph.value_info:
            elements = math.prod(dim.dim_value for dim in value.type.tensor_type.shape.dim)
            limits.check(f"the elements of {value.name!r}", elements, limits.TENSOR_ELEMENTS)
        return proto if _divides_by_minus_one(proto.graph) else _slimmed(proto)

    def reference(self) -> tuple[str, Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]] | None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            session = onnxruntime.InferenceSession(self._proto.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception:  # its errors share no other base. It lacks some of ONNX, such as batch-first layers.
            return None
        names = [output.name for output in session.get_outputs()]
        return f"ONNX Runtime {onnxruntime.__version__}", lambda inputs: dict(
            zip(names, session.run(names, inputs), strict=True)
        )


def _dim_name(given: str, otherwise: str) -> str:
    return otherwise if given in ("", "?", "-1", "None") else given


def _opset(proto: onnx.ModelProto) -> int:
    return max(
        (entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=_OLDEST_OPSET
    )


def _divides_by_minus_one(top: onnx.GraphProto) -> bool:
    """onnxslim folds in ONNX Runtime, where the lowest integer over -1 would end the process."""
    nodes = [node for graph in all_graphs(top) for node in graph.node]
    tensors = {tensor.name: tensor for graph in all_graphs(top) for tensor in graph.initializer}
    tensors |= {name: a.t for node in nodes for name in node.output for a in node.attribute if a.HasField("t")}
    names = {name for node in nodes if node.op_type in ("Div", "Mod") for name in node.input[1:]}
    divisors = (onnx.numpy_helper.to_array(tensors[name]) for name in names & tensors.keys())
    return any(divisor.dtype.kind == "i" and -1 in divisor for divisor in divisors)


def _slimmed(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Folds constants and shape arithmetic. Fusion is left to Relax, and what onnxslim cannot fold to the importer."""
    import onnxruntime
    import onnxslim

    onnxruntime.set_default_logger_severity(4)
    copy, root = onnx.ModelProto(), logging.getLogger()
    copy.CopyFrom(proto)
    level, handlers = root.level, root.handlers[:]
    with suppress(Exception):
        proto = (
            onnxslim.slim(copy, skip_optimizations=["graph_fusion", "dead_node_elimination"], size_threshold=1 << 24)
            or proto
        )
    root.level, root.handlers = level, handlers  # it reconfigures the application's logging
    return proto
