"""The kernels of a model that can be tuned, each as a model of its own."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvm_rnn.compiler import kernels, pipeline, records
from tvm_rnn.compiler.linking.link import link
from tvm_rnn.compiler.options import Options
from tvm_rnn.compiler.program import OperatorCall
from tvm_rnn.model import products
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.sizes import typical
from tvm_rnn.model.source import Model, in_turn
from tvm_rnn.ops.base import Operator

Candidate = dict[str, int | str]

# A kernel is timed at these values of any size that the model leaves free.
_FREE_SIZES = {"steps": 32, "batch": 1, "rows": 32}
_MOST_FIXED = 512  # beyond this many steps or rows, the code is as for any number, and a shorter run will do


@dataclass
class _Instance(Model):
    name: str
    operator: Operator
    sizes: dict[str, int | str]

    def trace(self, graph: Graph) -> None:
        sizes = graph.declare({"sizes": list(self.sizes.values())})["sizes"]
        inputs = [graph.input(name, *port) for name, port in self.operator.inputs(*sizes).items()]
        with graph.labelled(self.name):
            graph.outputs = products.call(self.operator, sizes, inputs)


class Task:
    """One workload, with its real weights and made-up inputs."""

    def __init__(self, call: OperatorCall, workload: records.Workload, options: Options) -> None:
        self.name, self.workload, self._operator = call.label.name, workload, call.operator.specimen()
        self._options = Options(options.target, workload["precision"], options.threads)
        self.sizes: dict[str, Any] = {
            name: size if isinstance(size, int) and size > 0 and (size <= _MOST_FIXED or name == "batch") else name
            for name, size in zip(self._operator.sizes, call.sizes, strict=True)
        }
        self.dims = {name: _FREE_SIZES.get(name, 32) for name, size in self.sizes.items() if isinstance(size, str)}
        self._timed_sizes = [self.dims.get(name, size) for name, size in self.sizes.items()]
        self.work = 0  # multiply-adds, roughly: the guide to a task's share of the time until that is measured
        self.repeats = 0.0  # how many runs of the instance one run of the model amounts to

    def count(self, call: OperatorCall) -> None:
        free = zip(self.sizes, call.sizes, strict=True)
        rows = max(math.prod(typical(size, _FREE_SIZES.get(name, 32)) for name, size in free), 1)
        self.repeats += rows / math.prod(self._timed_sizes)
        self.work += rows * key.work if (key := call.operator.tuning_key) else 0

    @in_turn()
    def prepare(self) -> None:
        self._program = pipeline.program_of(_Instance(self.name, self._operator, self.sizes), self._options)
        default = self._schedule({})
        self.space, self.manifest = default.scheduled.spaces[0], default.manifest
        self.default: Candidate = {name: options[0] for name, options in self.space.items()}
        self.inputs = self._operator.sample(np.random.default_rng(0), *self._timed_sizes)

    def _schedule(self, choices: Candidate) -> pipeline.Prepared:
        record = records.Record(self.workload, choices, "measured", 1, 1, final=True)
        return pipeline.schedule(self._program, self._options, [[record]])

    @in_turn()
    def compile(self, choices: Candidate, path: Path) -> Path:
        path.write_bytes(link("candidate.so", *self._schedule(choices), self._options)[0])
        return path


def tasks_of(model: Model, options: Options) -> list[Task]:
    """The heaviest first."""
    tasks: dict[str, Task] = {}
    for call, workload in kernels.workloads(pipeline.program_of(model, options), options).items():
        tasks.setdefault(str(workload), Task(call, workload, options)).count(call)
    return sorted(tasks.values(), key=lambda task: -task.work)
