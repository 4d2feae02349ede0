"""Reads float TFLite files."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from tvm_rnn.errors import Error
from tvm_rnn.frontends.common import read_bytes, refuse_unsupported
from tvm_rnn.frontends.tflite.file import File, TensorEntry
from tvm_rnn.frontends.tflite.operators import convert, unsupported
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.source import Model, Runner
from tvm_rnn.model.tensor import Tensor


def read(path: Path) -> Model:
    file = File(path, read_bytes(path))
    refuse_unsupported(str(path), ((reason, node.name) for node in file.nodes if (reason := unsupported(node))))
    file.check_types()
    return TFLiteModel(file)


class TFLiteModel(Model):
    def __init__(self, file: File) -> None:
        self.file = file

    def input_shapes(self) -> Mapping[str, Sequence[int | str]]:
        """The file does not say which free sizes are equal. Keras's models have the batch first in every input."""
        batch_first = not any(node.is_time_major for node in self.file.nodes)
        return {
            tensor.name: [
                size if size >= 0 else "batch" if batch_first and not axis else f"{tensor.name}_{axis}"
                for axis, size in enumerate(tensor.signature)
            ]
            for tensor in self.file.inputs
        }

    def trace(self, graph: Graph) -> None:
        shapes = graph.declare(self.input_shapes())
        values = {entry: graph.input(entry.name, shapes[entry.name], entry.dtype) for entry in self.file.inputs}
        variables: set[TensorEntry] = set()

        def tensor(entry: TensorEntry) -> Tensor:
            if entry not in values and entry.data is None:
                raise Error(f"tensor {entry.name!r} is read before any node computes it")
            return values.get(entry) or graph.constant(entry.data)

        for node in self.file.nodes:
            with graph.labelled(node.name, str(node)):
                own = {entry for entry in node.inputs if entry and entry.is_variable}  # a layer's state, from zero
                if shared := own & variables:
                    raise Error(f"it shares the variable {shared.pop().name!r} with another node, which is unsupported")
                variables |= own
                results = convert(
                    node, [tensor(entry) if entry and entry not in own else None for entry in node.inputs]
                )
                values |= {entry: graph.cast(x, entry.dtype) for entry, x in zip(node.outputs, results, strict=True)}
        graph.outputs = {entry.name: tensor(entry) for entry in self.file.outputs}

    def reference(self) -> tuple[str, Runner] | None:
        if not find_spec("ai_edge_litert") or any(node.is_custom for node in self.file.nodes):
            return None
        return "LiteRT", self._run_in_litert

    def _run_in_litert(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        litert = import_module("ai_edge_litert.interpreter")
        kernels = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = litert.Interpreter(model_content=self.file.data, experimental_op_resolver_type=kernels)
        for tensor in self.file.inputs:
            interpreter.resize_tensor_input(tensor.index, np.shape(arrays[tensor.name]))
        interpreter.allocate_tensors()
        interpreter.reset_all_variables()
        for tensor in self.file.inputs:
            interpreter.set_tensor(tensor.index, np.asarray(arrays[tensor.name], tensor.dtype))
        interpreter.invoke()
        return {tensor.name: interpreter.get_tensor(tensor.index) for tensor in self.file.outputs}
