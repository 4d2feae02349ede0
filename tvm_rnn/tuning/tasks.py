"""The kernels of a model that can be tuned, each as a program of its own."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tvm_rnn.compiler import kernels, pipeline, records
from tvm_rnn.compiler.linking.link import link
from tvm_rnn.compiler.lowering import lower
from tvm_rnn.compiler.options import Options
from tvm_rnn.compiler.passes.rewriting import copy_node, expressions
from tvm_rnn.compiler.program import FusedCall, OperatorCall, Program, Statement
from tvm_rnn.model import control, products, shaping
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.sizes import substituted, text, variables
from tvm_rnn.model.source import in_turn
from tvm_rnn.ops.base import Dim
from tvm_rnn.tuning.search import Candidate, Space

_LONGEST = 768  # beyond this many steps or rows, the code is the same, and a shorter run will do


class Task:
    """One workload, with its real weights and made-up inputs."""

    def __init__(
        self, program: Program, call: Statement, workload: records.Workload, options: Options, dims: Mapping[str, int]
    ) -> None:
        """`dims` gives the free dimensions' values. Any other, such as a loop's counter, is 0."""
        self.name, self.workload, self._call, self._dims = call.label.name, workload, call, dims
        self._parameters = program.graph.parameters
        self.names: list[str] = []  # of the nodes that it stands for
        self.precision = workload["precision"]
        self._options = Options(options.target, self.precision, options.threads)

    @property
    def is_layer(self) -> bool:
        return isinstance(self._call, OperatorCall)

    @property
    def work(self) -> int:
        """Multiply-adds of one call, roughly: the guide to which of several is the heaviest."""
        if not isinstance(call := self._call, OperatorCall) or not (key := call.operator.tuning_key):
            return 0
        return key.work * max(self._value(call.operator.steps_and_batch(*call.sizes)[0]), 1)

    def _value(self, size: Dim) -> int:
        return int(substituted(size, {name: self._dims.get(text(name), 0) for name in variables(size)}))

    @in_turn()
    def prepare(self) -> None:
        graph, rng = Graph(), np.random.default_rng(0)
        graph.parameters = self._parameters
        with graph.labelled(self.name):
            self.inputs = self._layer(graph, rng) if self.is_layer else self._fused(graph, rng)
        used = [
            [(node.op, node.sizes, [y.shape for y in node.results]) for node in graph.main.nodes],
            [s.shape for s in graph.inputs],
        ]
        used += [
            x.sizes() for node in graph.main.nodes for x in node.operands if x.known is not None and x.array is None
        ]
        for number, name in enumerate(dict.fromkeys(name for size in expressions(used) for name in variables(size))):
            graph.dims[text(name)] = name
            graph.input(f"size{number}", [name], "uint8")  # a call reads the size from this input's shape
            self.inputs[f"size{number}"] = np.zeros(self._value(name), np.uint8)
        self._program = lower(graph)
        self._keys = list(kernels.workloads(self._program, self._options).values())

    def _layer(self, graph: Graph, rng: np.random.Generator) -> dict[str, np.ndarray]:
        assert isinstance(self._call, OperatorCall)
        operator, (first, *sizes) = self._call.operator.specimen(), self._call.sizes
        sizes.insert(0, min(first, _LONGEST) if isinstance(first, int) else first)
        inputs = [
            control.resume(name, shaping.full(graph, port.shape, 0, port.dtype), in_place=True)
            if name in operator.kept
            else graph.input(name, *port)
            for name, port in operator.inputs(*sizes).items()
        ]
        graph.outputs = products.call(operator, sizes, inputs)
        sample = operator.sample(rng, *(max(self._value(size), 0) for size in sizes))
        return {name: array for name, array in sample.items() if name not in operator.kept}

    def _fused(self, graph: Graph, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Integer inputs are made up as zeros, as they may be used as indices."""
        call = self._call
        assert isinstance(call, FusedCall)
        copies = {x: graph.input(f"x{number}", *x.port) for number, x in enumerate(call.sources)}
        for node in (node for node in call.value.graph.main.all_nodes() if node in call.nodes):
            copy_node(graph, node, copies)
        graph.outputs = {"y": copies[call.value]}
        return {
            spec.name: rng.uniform(0.5, 1, list(map(self._value, spec.shape))).astype(spec.tensor.dtype)
            for spec in graph.inputs
        }

    @in_turn()
    def schedule(self, choices: Candidate) -> tuple[pipeline.Prepared, Candidate, Space]:
        """Returns the scheduled program, every choice that scheduling made, and the options of each choice."""
        with warnings.catch_warnings(action="ignore"):  # one choice may rule out another's option
            log = [records.imposed(key, choices) for key in self._keys]
            prepared = pipeline.schedule(self._program, self._options, [log])
        asked = list(prepared.variants[0].choices.values())
        made = {name: choice for each in asked for name, choice in each.made.items()}
        space = {name: options for each in asked for name, options in each.space.items()}
        if self._options.target.is_bare:  # most have no cache, and a count of instructions cannot see one
            space = {name: options for name, options in space.items() if not name.endswith(".prefetch")}
        return prepared, made, space

    @in_turn()
    def compile(self, prepared: pipeline.Prepared, path: Path) -> Path:
        path.write_bytes(link(f"candidate{self._options.suffix}", *prepared, self._options)[0])
        return path


def tasks_of(program: Program, options: Options, dims: Mapping[str, int]) -> list[Task]:
    """Calls that share a workload share its record, so the one with the most work stands for them all."""
    workloads = kernels.workloads(program, options).items()
    each = [
        Task(program, call, key, options, dims)
        for call, key in workloads
        if not isinstance(call, FusedCall) or call.nodes
    ]
    tasks: dict[str, Task] = {}
    for task in sorted(each, key=lambda task: task.work, reverse=True):
        tasks.setdefault(str(task.workload), task).names.append(task.name)
    return list(tasks.values())
