"""The whole model: built with any records and precisions, and run on the user's inputs or on made-up ones."""

import itertools
import warnings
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
from tvm_rnn.model.tensor import sources_of
from tvm_rnn.runtime import samples
from tvm_rnn.runtime.inputs import all_sizes, state_inputs

_LENGTHS = 32, 576, 4096  # tried in turn for the free dimensions, but for a batch, which is 1


class Whole:
    precision = "int8"  # as far as two builds must agree

    def __init__(self, program: Program, options: Options, given: Any, folder: Path, is_slow: bool) -> None:
        """Where running `is_slow`, the user's inputs serve for errors only, if made-up ones will do for times."""
        self.program, self.options = program, options
        self.manifest = Interface(program).manifest() | program.facts
        self.calls = [] if given is None else self._calls(given)
        made_up = (samples.made_up(self.manifest, {}, length) for length in _LENGTHS if is_slow or not self.calls)
        self.inputs = next(
            filter(self._suits, made_up), self.calls[0] if self.calls else samples.made_up(self.manifest, {})
        )
        self.dims = self._dims(self.inputs)
        self._paths = (folder / f"whole{number}.so" for number in itertools.count())

    def _calls(self, given: Any) -> list[samples.Arrays]:
        """A state that only `carry` would feed back is taken from the inputs, which hides its drift."""
        own = [] if self.manifest["backwards"] else state_inputs(self.manifest)
        pairs = self.manifest["likely_carry"]
        hint = f"If the model passes its own state, give carry={pairs}" if set(pairs.values()) - set(own) else ""
        try:
            calls = samples.calls(self.manifest, given)
        except Error as error:
            raise Error(f"{error}. {hint}" if hint else str(error)) from None
        if hint and len(calls) > 1:
            warnings.warn(f"no output is fed back between the calls, so drift may not count. {hint}", stacklevel=4)
        return calls

    def results(self) -> list[str]:
        """The outputs whose errors count: all but states that the user did not name and whose errors show in others."""
        manifest, outputs = self.manifest, self.program.graph.outputs
        if self.options.outputs or not samples.is_stream(manifest, self.calls):
            return list(outputs)
        supplied = state_inputs(manifest)
        inputs = {spec.name: spec.tensor for spec in self.program.graph.inputs if spec.name in supplied}
        pairs = manifest["carry"] or manifest["likely_carry"]
        fed, states = {name: inputs[pairs[name]] for name in outputs if pairs.get(name) in inputs}, set[str]()
        for _ in fed:  # a state may reach a result only through other states
            used = sources_of(x for name, x in outputs.items() if name not in fed or name in states)
            states = {name for name, x in fed.items() if x in used}
        return [name for name in outputs if name not in states]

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
        path.write_bytes(link("whole.so", *pipeline.schedule(self.program, options, [log]), options)[0])
        return path
