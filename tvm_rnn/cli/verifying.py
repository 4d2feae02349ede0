"""`verify`: a library's error against the model's own runtime, or else against our float32 build."""

import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import tvm_rnn
from tvm_rnn.cli.report import Report, chart, check_plot, table
from tvm_rnn.cli.running import made_up_inputs, named, read_arrays
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.files import scratch_folder
from tvm_rnn.model.source import Model
from tvm_rnn.runtime import chunks, samples
from tvm_rnn.runtime import library as library_format
from tvm_rnn.runtime.inputs import all_sizes, checked_inputs

Arrays = dict[str, np.ndarray]
_MADE_UP_CALLS = 8
_FP32_TOLERANCE = 1e-3  # times an output's largest value, if that exceeds 1


def verify(
    model: str, library: str, input: str | None, carry: Any, tolerance: float | None, device: str, plot: str | None
) -> Report:
    check_plot(plot)
    if tolerance is not None and not tolerance >= 0:
        raise mismatch("--tolerance", "a number of at least 0", tolerance)
    if carry and not input:
        raise Error("--carry needs --input, with the frames of each array along an extra first axis")
    source, manifest = tvm_rnn.read(model), library_format.read(Path(library)).manifest
    given, (name, reference) = read_arrays(input) if input else None, _reference(source, _for_any_length(manifest))
    with tvm_rnn.load(library, device) as net:
        if manifest["stream"]:
            whole = _whole_sequence(source, manifest, given, carry)
            expected = _run_reference(name, reference, _for_any_length(manifest), [whole], {})
            found, expected = _without_delays(manifest, chunks.streamed(net.stream(), manifest, whole), expected[0])
        else:
            frames, carry = _calls(manifest, given, carry)
            found = list(map((net.stream() if carry and carry == manifest["carry"] else net.stream(carry)).run, frames))
            expected = _run_reference(name, reference, manifest, frames, carry)

    is_float32 = manifest["precision"] == "fp32" and not manifest.get("quantised")
    results, curves, failures = {}, {}, []
    for spec in (spec for spec in manifest["outputs"] if spec["name"] in found[0]):
        key = spec["name"]
        ours, theirs = (np.array([frame[key] for frame in side], np.float64) for side in (found, expected))
        if ours.shape != theirs.shape:
            raise mismatch(
                f"the shape of output {key!r}", f"{list(theirs.shape[1:])} as in {name}", list(ours.shape[1:])
            )
        results[key], curves[key] = _compare(ours, theirs, 0 if carry else _time_axis(manifest, spec, ours.shape))
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        limit = tolerance if tolerance is not None else _FP32_TOLERANCE * scale if is_float32 else np.finfo(float).max
        if not results[key]["max_error"] <= limit:
            failures.append(f"the largest error of {key!r}, {results[key]['max_error']:.3g}, exceeds {limit:.3g}")
    if plot:
        with chart(plot, "step", "mean absolute error") as axes:
            for key, curve in curves.items():
                axes.plot(curve, label=key, marker="." if len(curve) < 50 else "")
    rows = [
        (
            key,
            f"{r['max_error']:.3g}",
            f"{r['mean_error']:.3g}",
            f"{r['snr_db']:.1f} dB",
            f"{r['early_error']:.3g} -> {r['late_error']:.3g}",
        )
        for key, r in results.items()
    ]
    heading = "output", "largest error", "mean error", "SNR", "drift (first -> last quarter)"
    finite = {key: {label: v if math.isfinite(v) else None for label, v in r.items()} for key, r in results.items()}
    lagging = [key for key in manifest["stream"].get("outputs", ()) if key not in results]
    notes = [f"{key} is not compared, as it lags and has no frames to drop" for key in lagging]
    return Report(
        {"reference": name, "outputs": finite, "passed": not failures},
        [f"reference: {name}", *table([heading, *rows]), *notes],
        "; ".join(failures),
    )


def _calls(
    manifest: Mapping[str, Any], given: Arrays | None, carry: dict[str, str]
) -> tuple[list[Arrays], dict[str, str]]:
    """And what passes between them. A library's own `carry` applies to made-up inputs and to stacked frames."""
    if given is None:
        calls, carry = [made_up_inputs(manifest, {})] * (_MADE_UP_CALLS if manifest["carry"] else 1), manifest["carry"]
    else:
        given = named(given, manifest, carry.values())
        carry = carry or (manifest["carry"] if samples.are_stacked(manifest, given) else {})
        calls = samples.frames(given) if carry else [given]
    return [checked_inputs(manifest["inputs"], call, carry.values()) for call in calls], carry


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
        stream, declared = manifest["stream"], model.input_shapes()
        given = made_up_inputs(manifest, {})
        count = _MADE_UP_CALLS + max(lag["delay"] for lag in stream["outputs"].values())
        for name, axis in stream["inputs"].items():
            shape = list(given[name].shape)
            stated = declared[name][axis] if name in declared else None
            shape[axis] = stated if isinstance(stated, int) else count * shape[axis]
            given[name] = np.random.default_rng(0).permutation(np.resize(given[name], math.prod(shape))).reshape(shape)
    return checked_inputs(manifest["inputs"], named(given, manifest))


def _without_delays(manifest: Mapping[str, Any], found: Arrays, expected: Arrays) -> tuple[list[Arrays], list[Arrays]]:
    """The frames that both have. A result that lags, and has no frames to drop, cannot be compared."""
    ours, theirs = {}, {}
    for name, lag in manifest["stream"]["outputs"].items():
        if (axis := lag["axis"]) is not None:
            count = min(found[name].shape[axis] - lag["delay"], expected[name].shape[axis])
            if count <= 0:
                raise Error(f"the sequence is too short: {name!r} lags by {lag['delay']} frames")
            ours[name] = found[name].take(range(lag["delay"], lag["delay"] + count), axis)
            theirs[name] = expected[name].take(range(count), axis)
        elif not lag["delay"]:
            ours[name], theirs[name] = found[name], expected[name]
    return [ours], [theirs]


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


def _float32_build(model: Model, manifest: Mapping[str, Any]) -> Callable[[Arrays], Arrays]:
    fixed = manifest.get("values", [])
    shapes = {s["name"]: s["shape"] for s in manifest["inputs"] + fixed if all(isinstance(d, int) for d in s["shape"])}
    values = {spec["name"]: np.array(spec["value"], spec["dtype"]) for spec in fixed}
    with scratch_folder() as folder, warnings.catch_warnings(action="ignore"):  # the user's own build has warned
        path = tvm_rnn.build(model, Path(folder, "reference.so"), precision="fp32", shapes=shapes, values=values)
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


def _time_axis(manifest: Mapping[str, Any], spec: Mapping[str, Any], stacked: tuple[int, ...]) -> int:
    """A stream's, the longest free axis, or else the longest but the last, counting the frames' axis in front."""
    if (axis := manifest["stream"].get("outputs", {}).get(spec["name"], {}).get("axis")) is not None:
        return int(axis) + 1
    declared = spec["shape"]
    axes = [axis for axis, dim in enumerate(declared, 1) if isinstance(dim, str)] or list(range(1, len(declared)))
    return max(axes, key=stacked.__getitem__, default=0)


def _compare(found: np.ndarray, expected: np.ndarray, time_axis: int) -> tuple[dict[str, float], np.ndarray]:
    if not found.size:
        found = expected = np.zeros([1] * found.ndim)
    with np.errstate(all="ignore"):
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        error = np.where(same, 0, np.abs(found - expected))
        noise = np.sum(error**2)
        snr = 10 * np.log10(np.sum(expected[np.isfinite(expected)] ** 2) / noise) if noise else math.inf
    curve = np.moveaxis(error, time_axis, 0).reshape(error.shape[time_axis], -1).mean(axis=1)
    quarter = max(len(curve) // 4, 1)
    figures = error.max(), error.mean(), snr, curve[:quarter].mean(), curve[-quarter:].mean()
    return dict(
        zip(("max_error", "mean_error", "snr_db", "early_error", "late_error"), map(float, figures), strict=True)
    ), curve
