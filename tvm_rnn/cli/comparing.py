"""Runs a library, its model's own runtime and fresh builds of that model on the same inputs."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import tvm_rnn
from tvm_rnn.cli.running import announced, made_up_inputs, named
from tvm_rnn.compiler import kernels, pipeline, records
from tvm_rnn.compiler.linking.link import link
from tvm_rnn.compiler.options import Options
from tvm_rnn.compiler.passes import starting
from tvm_rnn.compiler.program import Program
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.source import Model
from tvm_rnn.runtime import chunks, samples
from tvm_rnn.runtime.call import Loaded
from tvm_rnn.runtime.inputs import all_sizes, checked_inputs
from tvm_rnn.runtime.net import Net
from tvm_rnn.schedules.weights.formats import FP16, FP32, INT8
from tvm_rnn.support.files import scratch_folder
from tvm_rnn.target.description import Target
from tvm_rnn.tuning import accuracy

Arrays = dict[str, np.ndarray]
_MADE_UP_CALLS = 8
_FEW_VALUES = 64  # in an output. One call could then agree with another model's by chance.


class Comparison:
    """Results are by output name, with the calls along an extra first axis."""

    def __init__(self, model: Model, loaded: Loaded, given: Arrays | None, carry: dict[str, str]) -> None:
        self._model, self._session, self.manifest = model, loaded.session, loaded.manifest
        manifest = self.manifest
        self._carry = {} if carry == manifest["carry"] else carry  # which Python feeds back, and not the library
        if manifest["stream"]:
            self._calls, self.is_stream = [_whole_sequence(model, manifest, given, carry)], True
            if "owes" in manifest["stream"] and not chunks.is_whole_chunks(manifest, self._calls[0]):
                # Only the frames that whole chunks give can be compared.
                stream = {key: value for key, value in manifest["stream"].items() if key != "owes"}
                self.manifest = manifest = manifest | {"stream": stream}
        elif given is None:
            self._calls, self.is_stream = _made_up_calls(manifest), bool(manifest["carry"])
        elif self._carry:
            frames = samples.frames(named(given, manifest, carry.values()))
            self._calls, self.is_stream = [checked_inputs(manifest["inputs"], x, carry.values()) for x in frames], True
        else:
            self._calls = samples.calls(manifest, named(given, manifest, samples.carried_inputs(manifest)))
            self.is_stream = samples.is_stream(manifest, self._calls)
        self.found = self._run(Net(loaded, lambda: None))
        self.reference, expected = self._expect()
        self.found, self.expected = _cut_to(manifest, self.found, expected), _cut_to(manifest, expected, self.found)
        _check_shapes(self.reference, self.found, self.expected)

    @cached_property
    def in_float32(self) -> Arrays:
        """From a fresh build like the library, but with no layer narrowed."""
        return self._rebuilt(dict.fromkeys(kernels.narrowable(self._program), FP32.precision))

    @cached_property
    def as_narrow(self) -> Arrays:
        """From a fresh build with the library's precisions. A layer that it does not name takes the narrowest."""
        own = {layer["name"]: layer["workload"]["precision"] for layer in self.manifest["layers"]}
        narrowest = next((each for each in (INT8, FP16) if each.precision in own.values()), FP32).precision
        return self._rebuilt({name: own.get(name, narrowest) for name in kernels.narrowable(self._program)})

    def states(self) -> list[str]:
        carry = self._carry or samples.fed_back(self.manifest)
        return accuracy.states(self._program.graph, carry) if carry and self.is_stream else []

    @cached_property
    def _options(self) -> Options:
        """The library's, for the variant that the device runs."""
        manifest = self.manifest
        variant = next(v for v in manifest["variants"] if set(v["features"]) <= self._session.cpu.features)
        return Options(
            Target(variant["architecture"], variant["core"], frozenset(variant["features"]), variant["os"]),
            manifest["precision"],
            outputs=[spec["name"] for spec in manifest["outputs"]],
            stream=manifest["stream"].get("inputs", {}),
            carry=manifest.get("stream_carry", manifest["carry"]),
            any_chunk=manifest["stream"].get("any_chunk", False),
            **_fixed(manifest),
        )

    @cached_property
    def _program(self) -> Program:
        with pipeline.explained(self._model, self._options), warnings.catch_warnings(action="ignore"):
            return pipeline.program_of(self._model, self._options)  # the user's own build gave any warning

    def _rebuilt(self, precisions: Mapping[str, str]) -> Arrays:
        options = replace(self._options, precisions=precisions)
        # On a quantised file's grid, another order of sums can move a value by a whole step, so it keeps its schedules.
        tuned = self.manifest["layers"] if self.manifest.get("quantised") else []
        log = [records.imposed(layer["workload"] | {"threads": 1}, layer["choices"]) for layer in tuned]
        with scratch_folder() as folder:
            path = folder / f"rebuilt{options.suffix}"
            with pipeline.explained(self._model, options):
                code, _ = link(path.name, *pipeline.schedule(self._program, options, [log]), options)
            path.write_bytes(code)
            with tvm_rnn.load(path, self._session.name) as net:
                return _cut_to(self.manifest, self._run(net), self.found)

    def _run(self, net: Net) -> Arrays:
        if "owes" in self.manifest["stream"]:
            return _stacked([chunks.whole_result(net.stream(), self.manifest, self._calls[0], in_pieces=True)])
        if self.manifest["stream"]:
            return _stacked(
                [_without_delays(self.manifest, chunks.streamed(net.stream(), self.manifest, *self._calls))]
            )
        return _stacked(list(map(net.stream(self._carry or None).run if self.is_stream else net.run, self._calls)))

    def _expect(self) -> tuple[str, Arrays]:
        manifest = _for_any_length(self.manifest)
        name, run = _reference(self._model, manifest)
        carry = self._carry or manifest["carry"]
        if carry or manifest["stream"] or not self.is_stream:
            return name, _stacked(_run_reference(name, run, manifest, self._calls, carry))
        # The state is inside the library, where the model's own runtime has no way to keep it.
        first = _stacked(_run_reference(name, run, manifest, self._calls[:1], {}))
        _check_shapes(name, {key: y[:1] for key, y in self.found.items()}, first)
        both = {key: np.concatenate([y, self.in_float32[key][1:]]) for key, y in first.items()}
        return f"{name} for the first call, and then a float32 build, which keeps the state", both


def as_streamed(model: Model, manifest: Mapping[str, Any]) -> Model:
    """Under `stream` and `carry`, a file of one block runs on many. One alone would leave its state untested."""
    if not (carry := manifest.get("stream_carry")):
        return model
    graph = Graph(values=_fixed(manifest)["values"], time=manifest["stream"]["inputs"])
    with warnings.catch_warnings(action="ignore"):  # the user's own build gave any warning
        return starting.with_steps(model, graph, carry)


def _cut_to(manifest: Mapping[str, Any], results: Arrays, others: Arrays) -> Arrays:
    """The frames that both have. A stream with no flush has yet to give the sequence's last ones."""
    cut = dict(results)
    for name, lag in () if "owes" in manifest["stream"] else manifest["stream"].get("outputs", {}).items():
        if lag["axis"] is not None and name in others and others[name].ndim == results[name].ndim > lag["axis"] + 1:
            axis = lag["axis"] + 1
            cut[name] = results[name].take(range(min(results[name].shape[axis], others[name].shape[axis])), axis)
    return cut


def _check_shapes(reference: str, found: Arrays, expected: Arrays) -> None:
    for name, y in found.items():
        if y.shape != expected[name].shape:
            wanted = f"{list(expected[name].shape[1:])} as in {reference}"
            raise mismatch(f"the shape of output {name!r}", wanted, list(y.shape[1:]))


def _stacked(calls: list[Arrays]) -> Arrays:
    return {name: _padded([np.asarray(call[name], np.float64) for call in calls]) for name in calls[0]}


def _padded(results: list[np.ndarray]) -> np.ndarray:
    """Where lengths depend on values, the shorter are filled with -1, which is no token."""
    shape = [max(1, *sizes) for sizes in zip(*(y.shape for y in results), strict=True)]
    stack = np.full([len(results), *shape], -1.0)
    for number, y in enumerate(results):
        stack[number][tuple(slice(size) for size in y.shape)] = y
    return stack


def _made_up_calls(manifest: Mapping[str, Any]) -> list[Arrays]:
    sizes = (math.prod(dim if isinstance(dim, int) else 1 for dim in spec["shape"]) for spec in manifest["outputs"])
    count = _MADE_UP_CALLS if manifest["carry"] or max(sizes) < _FEW_VALUES else 1
    calls = [made_up_inputs(manifest, {}), *(samples.made_up(manifest, {}, seed=seed) for seed in range(1, count))]
    return [{name: x for name, x in call.items() if name not in manifest["carry"].values()} for call in calls]


def _for_any_length(manifest: Mapping[str, Any]) -> Mapping[str, Any]:
    """As if `shapes` had not fixed a stream's chunk."""
    time = manifest["stream"].get("inputs", {})
    inputs = [
        spec
        | {
            "shape": [
                f"{spec['name']} frames" if axis == time.get(spec["name"]) and isinstance(dim, int) else dim
                for axis, dim in enumerate(spec["shape"])
            ]
        }
        for spec in manifest["inputs"]
    ]
    return {**manifest, "inputs": inputs}


def _whole_sequence(model: Model, manifest: Mapping[str, Any], given: Arrays | None, carry: dict[str, str]) -> Arrays:
    if carry:
        raise Error("the library was built with `stream`: leave out --carry, and pass a whole sequence")
    if given is None:
        given = announced(_made_up_sequence(model, manifest))
    given = named(given, manifest)
    if samples.are_stacked(manifest, given):
        calls, axes = samples.calls(manifest, given), manifest["stream"]["inputs"]
        return calls[0] | {name: np.concatenate([call[name] for call in calls], axis) for name, axis in axes.items()}
    return checked_inputs(manifest["inputs"], given)


def _made_up_sequence(model: Model, manifest: Mapping[str, Any]) -> Arrays:
    """It outlasts the delay and the histories, or else the oldest taps would see nothing but padding."""
    stream, declared, arrays = manifest["stream"], model.input_shapes(), samples.made_up(manifest, {})
    delay = max(lag["delay"] for lag in stream["outputs"].values())
    count = _MADE_UP_CALLS + (delay // chunks.hop(manifest) if stream.get("any_chunk") else delay)
    first, axis = next(iter(stream["inputs"].items()))
    count += _reach(manifest) // arrays[first].shape[axis]
    for name, axis in stream["inputs"].items():
        shape = list(arrays[name].shape)
        stated = declared[name][axis] if name in declared else None
        shape[axis] = stated if isinstance(stated, int) else count * shape[axis]
        arrays[name] = np.random.default_rng(0).permutation(np.resize(arrays[name], math.prod(shape))).reshape(shape)
    return arrays


def _reach(manifest: Mapping[str, Any]) -> int:
    """About how many frames of the first input the histories span. Only a ring says which of its axes is time."""
    return sum(
        spec["ring"]["frames"] * chunks.hop(manifest)
        if "ring" in spec
        else max(size for size in (0, *spec["shape"]) if isinstance(size, int))
        for spec in manifest["states"]
        if ".history" in spec["name"]
    )


def _without_delays(manifest: Mapping[str, Any], streamed: Arrays) -> Arrays:
    """A result that lags, and has no frames to drop, cannot be compared."""
    results = {}
    for name, lag in manifest["stream"]["outputs"].items():
        if (axis := lag["axis"]) is not None:
            if streamed[name].shape[axis] <= lag["delay"]:
                raise Error(f"the sequence is too short: {name!r} lags by {lag['delay']} frames")
            results[name] = streamed[name].take(range(lag["delay"], streamed[name].shape[axis]), axis)
        elif not lag["delay"]:
            results[name] = streamed[name]
    return results


def _reference(model: Model, manifest: Mapping[str, Any]) -> tuple[str, Callable[[Arrays], Arrays]]:
    """It takes the library's inputs. The model's own runtime is given the fixed ones too."""
    if not (own := model.reference()):
        return "tvm_rnn's own float32 build for this machine", _float32_build(model, manifest)

    def run(inputs: Arrays) -> Arrays:
        sizes = all_sizes(manifest, {name: array.shape for name, array in inputs.items()})
        fixed = {
            spec["name"]: np.full([sizes.get(dim, dim) for dim in spec["shape"]], spec["value"], spec["dtype"])
            for spec in manifest.get("values", [])
        }
        return own[1](inputs | fixed)

    return own[0], run


def _fixed(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The `shapes` and `values` that give a build these inputs."""
    values = manifest.get("values", [])
    specs = [spec for spec in manifest["inputs"] + values if all(isinstance(d, int) for d in spec["shape"])]
    return {
        "shapes": {spec["name"]: tuple(spec["shape"]) for spec in specs},
        "values": {spec["name"]: np.array(spec["value"], spec["dtype"]) for spec in values},
    }


def _float32_build(model: Model, manifest: Mapping[str, Any]) -> Callable[[Arrays], Arrays]:
    with scratch_folder() as folder, warnings.catch_warnings(action="ignore"):  # the user's own build has warned
        path = tvm_rnn.build(model, Path(folder, "reference.so"), precision=FP32.precision, **_fixed(manifest))
        return tvm_rnn.load(path).run


def _run_reference(
    name: str,
    run: Callable[[Arrays], Arrays],
    manifest: Mapping[str, Any],
    frames: list[Arrays],
    carry: Mapping[str, str],
) -> list[Arrays]:
    sizes = all_sizes(manifest, {key: array.shape for key, array in frames[0].items()})
    absent = {
        s["name"]: np.zeros([sizes.get(d, d) for d in s["shape"]], s["dtype"])
        for s in manifest["inputs"]
        if s["name"] not in frames[0]
    }
    results = []
    for frame in frames:
        try:
            results.append(run(absent | frame))
            absent |= {target: results[-1][source] for source, target in carry.items()}
            results[-1] = {spec["name"]: results[-1][spec["name"]] for spec in manifest["outputs"]}
        except Exception as error:  # each runtime has its own kinds
            raise Error(
                f"{name} cannot run the model on the library's inputs and outputs: {' '.join(str(error).split())}"
            ) from error
    return results
