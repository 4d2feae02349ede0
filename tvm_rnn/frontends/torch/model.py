"""A snapshot of a module, and its exported graph."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from tvm_rnn import limits
from tvm_rnn.frontends.common import refuse_unsupported
from tvm_rnn.frontends.torch import sizes
from tvm_rnn.frontends.torch.export import FlatModule, export, input_nodes
from tvm_rnn.frontends.torch.importer import Importer, dtype_name
from tvm_rnn.frontends.torch.operators import unsupported
from tvm_rnn.model.graph import Graph, Model, Shapes


class TorchModel(Model):
    def __init__(self, module: object, example_inputs: object) -> None:
        self.module = FlatModule(module, example_inputs)
        self.program = export(self.module)
        limits.check(f"the operators in {self.module.title}", len(self.program.graph.nodes), limits.NODES)
        refuse_unsupported(self.module.title, unsupported(self.program))
        self.inputs = dict(zip(self.module.examples, input_nodes(self.program), strict=True))
        self.sizes = sizes.input_sizes(self.program, self.inputs)

    def input_shapes(self) -> Mapping[str, Sequence[int | str]]:
        return {name: sizes.declared(name, node.meta["val"], self.sizes) for name, node in self.inputs.items()}

    def trace(self, shapes: Shapes) -> Graph:
        graph = Graph(shapes)
        declared = graph.declare(self.input_shapes())
        inputs = {
            node: graph.input(name, declared[name], dtype_name(node.meta["val"].dtype))
            for name, node in self.inputs.items()
        }
        symbols = {symbol: size if isinstance(size, int) else graph.dims[size] for symbol, size in self.sizes.items()}
        with graph.body() as outputs:
            importer = Importer(graph, symbols)
            outputs.update(zip(self.module.output_names, importer.run(self.program, inputs), strict=True))
        return graph

    def reference(self) -> tuple[str, Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]]:
        def run(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            examples = self.module.examples
            with torch.no_grad():
                results = self.module(*(torch.tensor(arrays[name], dtype=examples[name].dtype) for name in examples))
            return {name: y.detach().numpy() for name, y in zip(self.module.output_names, results, strict=True)}

        return "PyTorch", run
