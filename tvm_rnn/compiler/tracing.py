"""From a model and its options to a program."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import tirx

from tvm_rnn.compiler import passes, records, swapping
from tvm_rnn.compiler.economising import economise
from tvm_rnn.compiler.layouts import CHANNELS, TIME, Layouts
from tvm_rnn.compiler.lowering import lower
from tvm_rnn.compiler.options import Options
from tvm_rnn.compiler.passes import carrying, starting, tidying
from tvm_rnn.compiler.passes.streams import fixed, lengths, pairing, proof
from tvm_rnn.compiler.program import Program
from tvm_rnn.errors import Error, mismatch, one_of, shape_text
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.sizes import mentions, text, variables
from tvm_rnn.model.source import Model
from tvm_rnn.model.tensor import Requirement, Tensor
from tvm_rnn.ops.base import Dim, Shape
from tvm_rnn.runtime.inputs import converted


class _Graph(Graph):
    """Gives each fixed value its input's type, and notes both for the manifest."""

    def __init__(self, options: Options) -> None:
        super().__init__(
            options.shapes, {name: np.asarray(value) for name, value in options.values.items()}, options.stream
        )
        self.precision = options.precision
        self._given, self.fixed = options.values, list[dict[str, Any]]()
        self.swappable: dict[str, Any] = {}  # the manifest's entry for weights that may be swapped

    def input(self, name: str, shape: Shape, dtype: str = "float32", optional: bool = False, fill: Dim = 0) -> Tensor:
        if name in self.values and name not in self.arguments:
            value = self.values[name] = converted(f"{name!r} in values", self._given[name], dtype)
            dims = [dim if isinstance(dim, int) else text(dim) for dim in shape]
            self.fixed.append({"name": name, "shape": dims, "dtype": dtype, "value": value.tolist()})
        return super().input(name, shape, dtype, optional, fill)

    def check_sizes(self) -> None:
        """A call could not tell a size that only a fixed input has."""
        told = {text(name) for spec in self.inputs for dim in spec.shape for name in variables(dim)}
        for spec in self.fixed:
            if any(isinstance(dim, str) and dim not in told for dim in spec["shape"]):
                wanted = f"a whole array of shape {shape_text(spec['shape'])}, or that shape in shapes"
                raise mismatch(f"the value of {spec['name']!r} in values", wanted, "one number")


class _Loose(_Graph):
    """Leaves free what `shapes` fixes, or only what it fixes at 1. In one frame, time is like any other axis."""

    def __init__(self, options: Options, only_ones: bool) -> None:
        super().__init__(options)
        self._only_ones = only_ones

    def _is_loose(self, size: int) -> bool:
        return size == 1 or not self._only_ones

    def stated_shape(self, name: str) -> list[int | str]:
        return [f"{name}_{axis}" if self._is_loose(size) else size for axis, size in enumerate(self.shapes[name])]

    def declare(self, declared: Mapping[str, Sequence[int | str]]) -> dict[str, list[Dim]]:
        if not self.arguments:
            pairs = (pair for name, shape in self.shapes.items() for pair in zip(declared[name], shape, strict=True))
            self.dims |= {dim: size for dim, size in pairs if isinstance(dim, str) and not self._is_loose(size)}
            self.shapes = {}
        return super().declare(declared)


class _Freed(_Graph):
    """Frees the lengths in `stream` that the model fixes. Tracing ends where the model insists on one."""

    def declare(self, declared: Mapping[str, Sequence[int | str]]) -> dict[str, list[Dim]]:
        return super().declare(declared if self.arguments else {**declared, **self._declare_time(declared)})

    @property
    def lengths(self) -> list[tirx.Var]:
        return [self.dims[name] for name in (f"{name}_frames" for name in self.time) if name in self.dims]

    def equate(self, a: Dim, b: Dim, message: str = "") -> Dim:
        if any(isinstance(m, int) and mentions(n, length) for m, n in ((a, b), (b, a)) for length in self.lengths):
            raise Error(message)
        return super().equate(a, b, message)


class _Plain(_Graph):
    """Does not take the lengths in `stream` to be long."""

    def _declare_time(self, declared: Mapping[str, Sequence[int | str]]) -> dict[str, list[int | str]]:
        for name, axis in self.time.items():
            if isinstance(dim := declared[name][axis], str) and dim not in self.dims:
                self.dims[dim] = tirx.Var(dim, "int64")
                self.facts.free.append(self.dims[dim])
        return super()._declare_time(declared)


def _traced(model: Model, graph: _Graph, options: Options) -> _Graph:
    if options.swappable:
        graph.swappable = swapping.trace(model, graph)
    else:
        model.trace(graph)
    graph.check_sizes()
    if options.carry:
        (starting.start_from if options.stream else carrying.carry_outputs)(graph, options.carry)
    for name in options.outputs or ():
        if name not in graph.outputs:
            raise mismatch("a name in outputs", one_of(graph.outputs), repr(name))
    graph.outputs = {name: x for name, x in graph.outputs.items() if name in (options.outputs or graph.outputs)}
    if graph.time:
        fixed.anchor_slices(graph)
    passes.simplify(graph, options.for_old_key)
    return graph


def program_of(model: Model, options: Options, logs: records.Logs = (), lanes: str = "") -> Program:
    """The `logs` may choose layouts. `lanes` replaces their default."""
    if not isinstance(model, Model):
        raise mismatch("model", "a layer, an operator, or the result of read or from_torch", type(model).__name__)
    if not options.stream and not options.carry:
        options = replace(options, stream=model.time)
    if options.stream and options.carry:
        model = starting.with_steps(model, _Graph(options), options.carry)
    graph, facts = _traced(model, _Graph(options), options), dict[str, Any]()
    if options.any_chunk and not graph.time:
        raise Error("`any_chunk` needs to know the time axis: give it in `stream`")
    if options.stream:
        _check_fixed_lengths(model, graph, options)
    elif not options.carry:
        pairs = pairing.likely_pairs(graph)
        facts = {"likely_carry": pairs, "stream_refusal": _stream_refusal(model, graph, options, pairs)}
    layouts, conditions = Layouts(options, logs, lanes), _conditions_of_length(model, graph, options)
    is_small = options.target.machine.is_small
    passes.optimize(graph, not facts.get("stream_refusal"), layouts.takes_time, options.any_chunk, conditions, is_small)
    program = lower(graph)
    if any(layout["lanes"] == TIME for layout in layouts.made):
        program.in_channels = partial(program_of, model, options, lanes=CHANNELS)
    optional = {"quantised": graph.is_quantised, "values": graph.fixed, "layouts": layouts.made}
    optional |= {"sample_rate": model.sample_rate, "parameters": graph.swappable}
    optional |= {"stream_carry": dict(options.carry) if options.stream else {}}
    program.facts = facts | {key: value for key, value in optional.items() if value}
    program.facts |= {} if model.loudness is None else {"loudness": model.loudness}
    if is_small:
        economise(program)
    return program


def _check_fixed_lengths(model: Model, graph: Graph, options: Options) -> None:
    if any(isinstance(spec.shape[graph.time[spec.name]], int) for spec in graph.inputs if spec.name in graph.time):
        freed = _Freed(options)
        with suppress(Error), warnings.catch_warnings(action="ignore"):
            model.trace(freed)
        fixed.refuse_uses_of_length(freed, freed.lengths)


def _conditions_of_length(model: Model, graph: Graph, options: Options) -> list[Requirement]:
    if all(isinstance(spec.shape[graph.time[spec.name]], int) for spec in graph.inputs if spec.name in graph.time):
        return []
    plain = _Plain(options)
    with suppress(Error), warnings.catch_warnings(action="ignore"):
        model.trace(plain)
        plain.outputs = {name: x for name, x in plain.outputs.items() if name in graph.outputs}
        tidying.prune(plain)
    return list(lengths.conditions(plain))


def _stream_refusal(model: Model, graph: Graph, options: Options, pairs: Mapping[str, str]) -> str:
    """Why a library that is built with neither `stream` nor `carry` cannot stream, if it cannot."""
    if graph.stream_doubt:
        return f"cannot stream the model: {graph.stream_doubt}. Build each as a library of its own"
    if not (doubt := _doubt(model, graph, options)):
        return ""
    reason = "it has no recurrent layer to carry" if pairs and not carrying.layers(graph) else doubt.reason
    wiring = f". If it takes one frame and passes all its state in and out, give carry={pairs} instead" * bool(pairs)
    remedy = f"Build with its time axis, as in stream={doubt.time}"
    return f"cannot stream the model as it was built: {reason}. {remedy}{wiring}"


def _doubt(model: Model, graph: Graph, options: Options) -> proof.Doubt | None:
    if carrying.has_states(graph) or (model.declares_state and not carrying.obstacles(graph)):
        return None
    if not options.shapes:
        return proof.doubt(graph)
    for only_ones in False, True:
        with suppress(Error), warnings.catch_warnings(action="ignore"):
            return proof.doubt(_traced(model, _Loose(options, only_ones), options))
    if proof.takes_one_step(graph) and any(1 in shape for shape in options.shapes.values()):
        return proof.Doubt("`shapes` fixes an axis at 1 that could be time", proof.likeliest(graph))
    return proof.doubt(graph)
