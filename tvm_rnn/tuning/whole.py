"""The whole model: built with any records and precisions, and run on the user's inputs or on made-up ones."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvm_rnn.compiler import pipeline, records
from tvm_rnn.compiler.linking.interface import Interface
from tvm_rnn.compiler.linking.link import link
from tvm_rnn.compiler.options import Options
from tvm_rnn.compiler.program import Program
from tvm_rnn.errors import Error
from tvm_rnn.model.sizes import substituted, text, variables
from tvm_rnn.model.source import in_turn
from tvm_rnn.runtime import samples
from tvm_rnn.runtime.inputs import all_sizes
from tvm_rnn.schedules.routine import Arena
from tvm_rnn.schedules.weights.formats import INT8
from tvm_rnn.tuning import accuracy

_LENGTHS = 32, 576, 4096  # tried in turn for the free dimensions. A free batch is always 1.


class Whole:
    precision = INT8.precision  # its layers may be this narrow, so two builds need agree only that closely

    def __init__(self, program: Program, options: Options, given: Any, folder: Path, is_slow: bool) -> None:
        """On a device that `is_slow`, times are taken on short made-up inputs, and `given` only measures errors."""
        self.program, self.options = program, options
        self.manifest = Interface(program).manifest() | program.facts
        self.calls = [] if given is None else self._calls(given)
        made_up = (samples.made_up(self.manifest, {}, length) for length in _LENGTHS if is_slow or not self.calls)
        self.inputs = next(
            filter(self._suits, made_up), self.calls[0] if self.calls else samples.made_up(self.manifest, {})
        )
        self.dims = self._dims(self.inputs)
        self._paths = (folder / f"whole{number}{options.suffix}" for number in itertools.count())
        self.weight_bytes: dict[Path, Counter[str]] = {}  # of each layer, in each library

    def _calls(self, given: Any) -> list[samples.Arrays]:
        try:
            return samples.calls(self.manifest, given)
        except Error as error:
            hint = f". If the model passes its own state, give carry={self._uncarried}" if self._uncarried else ""
            raise Error(f"{error}{hint}") from None

    @property
    def _uncarried(self) -> dict[str, str]:
        """Outputs and inputs that look like a state, if a stream would not feed them all back."""
        pairs = self.manifest["likely_carry"]
        return pairs if pairs != samples.fed_back(self.manifest) else {}

    def check_drift_counts(self) -> None:
        """A state that is taken from the inputs in every call would hide the error that builds up in it."""
        if self._uncarried and len(self.calls) > 1:
            raise Error(
                "no output is fed back between the calls in `inputs`, so the error that builds up in a state would not "
                f"count. Give carry={self._uncarried}, or if the model has no state, give the inputs of one call"
            )

    def states(self) -> list[str]:
        """The outputs that a tolerance does not apply to."""
        if self.options.outputs or not samples.is_stream(self.manifest, self.calls):
            return []
        return accuracy.states(self.program.graph, samples.fed_back(self.manifest))

    def _dims(self, inputs: Mapping[str, np.ndarray]) -> dict[str, int]:
        return all_sizes(self.manifest, {name: array.shape for name, array in inputs.items()})

    def _suits(self, inputs: Mapping[str, np.ndarray]) -> bool:
        try:
            dims = self._dims(inputs)
        except Error:
            return False
        conditions = (requirement.condition for requirement in self.program.graph.main.requirements)
        return all(substituted(each, {name: dims[text(name)] for name in variables(each)}) for each in conditions)

    @in_turn()
    def compile(self, log: Sequence[records.Record] = (), precisions: Mapping[str, str] | None = None) -> Path:
        path = next(self._paths)
        options = self.options if precisions is None else replace(self.options, precisions=precisions)
        prepared = pipeline.schedule(self.program, options, [log])
        path.write_bytes(link(f"whole{options.suffix}", *prepared, options)[0])
        sizes = self.weight_bytes[path] = Counter()
        for call, invocation in prepared.variants[0].invocations.items():
            sizes[call.label.name] += sum(own.size for own in invocation.own if isinstance(own, Arena))
        return path
