"""`tune`, and with `-o` all the way to a verified library."""

import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

import tvm_rnn
from tvm_rnn import arguments, files
from tvm_rnn.cli.building import hint_lines
from tvm_rnn.cli.report import Report, chart, check_plot, table
from tvm_rnn.cli.running import named, read_arrays
from tvm_rnn.cli.verifying import verify
from tvm_rnn.compiler import pipeline
from tvm_rnn.compiler.linking.link import is_archive
from tvm_rnn.compiler.options import checked_options, choose_target
from tvm_rnn.model.source import Model
from tvm_rnn.runtime import samples
from tvm_rnn.runtime.inputs import state_inputs

_FOR_THE_LIBRARY = 0.08  # of the budget


def tune(
    model: str, seconds: float, started: float, plot: str | None, output: str | None, input: str | None, **options: Any
) -> Report:
    check_plot(plot)
    source, seconds = tvm_rnn.read(model), arguments.positive("seconds", seconds)
    device, cluster, tolerance, log = (options.pop(name) for name in ("device", "cluster", "tolerance", "log"))
    options["target"] = choose_target(options["target"], device, options.pop("os"), cluster)
    if output:
        pipeline.destination(output)
    manifest = _manifest(source, options)
    inputs = named(read_arrays(input), manifest, state_inputs(manifest)) if input else None
    left = max(seconds * (1 - _FOR_THE_LIBRARY * bool(output)) - (time.monotonic() - started), 0.01)
    layers = tvm_rnn.tune(source, device, left, tolerance=tolerance, inputs=inputs, cluster=cluster, log=log, **options)
    if plot:
        (_draw_mixes if tolerance else _draw_trials)(plot, layers)
    lines = [*_lines(layers), *([] if tolerance or options["precision"] else hint_lines(manifest))]
    if not output:
        return Report(layers, lines)
    options["precision"] = "auto" if tolerance else options["precision"]
    path = tvm_rnn.build(source, output, log=log, **options)
    with files.scratch_folder() as scratch:
        carry = dict[str, str]()
        if inputs and samples.are_stacked(manifest, inputs):
            carry = {} if manifest["stream"] else manifest["carry"] or manifest["likely_carry"]
            input = str(scratch / "frames.npz")
            np.savez(input, **_to_verify(manifest, samples.calls(manifest, inputs), carry))
        loadable = tvm_rnn.build(source, scratch / "m.so", log=log, **options) if is_archive(path.name) else path
        check = verify(model, str(loadable), input, carry, None, device, None)
    layers[0]["model"] |= {"library": str(path), "verified": check.data}
    return Report(layers, [*lines, *check.lines, f"wrote {path} and {path.with_suffix('.h')}"], check.failure)


def _to_verify(manifest: Mapping[str, Any], calls: list[samples.Arrays], carry: Mapping[str, str]) -> dict[str, Any]:
    """`verify` takes a stream's whole sequence, and frames only with a state to carry, which starts from zero."""
    if axes := manifest["stream"].get("inputs"):
        return calls[0] | {name: np.concatenate([call[name] for call in calls], axis) for name, axis in axes.items()}
    if not carry:
        return calls[0]
    return {name: np.stack([call[name] for call in calls]) for name in calls[-1] if name not in carry.values()}


def _manifest(source: Model, options: Mapping[str, Any]) -> dict[str, Any]:
    checked = replace(checked_options(**options), precision=None)
    with pipeline.explained(source, checked):
        return pipeline.schedule(pipeline.program_of(source, checked), checked, []).manifest


def _cost(cost: float, origin: str) -> str:
    return f"{cost:,.0f} estimated cycles" if origin == "estimated" else f"{cost * 1e6:,.1f} us"


def _lines(layers: list[dict[str, Any]]) -> list[str]:
    model, origin = layers[0]["model"], layers[0]["origin"]
    rows = [
        (
            k["name"],
            len(k["trials"]),
            _cost(k["before"], origin),
            _cost(k["after"], origin),
            f"{k['before'] / k['after']:.2f}x",
        )
        for k in (*layers, *model["fused"])
    ]
    lines = table([("kernel", "trials", "before", "after", "speed-up"), *rows])
    if "tolerance" in model:
        lines += table([("layer", "precision"), *model["precisions"].items()])
        error = f"largest error {model['error']:.3g} of {model['tolerance']:g} allowed in {', '.join(model['outputs'])}"
        lines.append(f"{error}, and {model['gain']:.2f}x as fast as float32")
    if model["before"]:
        before, after = model["before"], model["after"]
        lines.append(
            f"a call took {_cost(before, origin)} before and {_cost(after, origin)} after: {before / after:.2f}x"
        )
    return lines


def _draw_trials(path: str, layers: list[dict[str, Any]]) -> None:
    with chart(path, "trial", "time relative to the default") as axes:
        for kernel in layers:
            ratios = [ratio for ratio in kernel["trials"] if ratio is not None]
            (line,) = axes.plot(list(accumulate(ratios, min)), drawstyle="steps-post", label=kernel["name"])
            axes.plot(ratios, ".", color=line.get_color(), alpha=0.4)


def _draw_mixes(path: str, layers: list[dict[str, Any]]) -> None:
    model = layers[0]["model"]
    with chart(path, "time relative to float32", "largest error") as axes:
        for label, size in ("tried", 25), ("chosen", 100):
            mixes = [mix for mix in model["mixes"] if label == "tried" or mix["precisions"] == model["precisions"]]
            axes.scatter([mix["time"] for mix in mixes], [mix["error"] for mix in mixes], size, label=label)
        axes.axhline(model["tolerance"], color="black", linewidth=1, label="tolerance")
        axes.set_yscale("symlog", linthresh=model["tolerance"] / 100)
        axes.set_ylim(bottom=0)
