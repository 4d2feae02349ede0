"""`tune`, and with `-o` all the way to a verified library."""

import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import tvm_rnn
from tvm_rnn.cli.building import hint_lines
from tvm_rnn.cli.feeding import Feed
from tvm_rnn.cli.report import Report, chart, check_plot, table
from tvm_rnn.cli.running import named, read_input
from tvm_rnn.cli.sound import Sound
from tvm_rnn.cli.verifying import state_lines, verify
from tvm_rnn.compiler import pipeline
from tvm_rnn.compiler.linking.link import is_archive
from tvm_rnn.compiler.options import checked_options, choose_target
from tvm_rnn.model.source import Model
from tvm_rnn.runtime import library
from tvm_rnn.runtime.inputs import state_inputs
from tvm_rnn.schedules.weights.formats import FP32
from tvm_rnn.support import arguments, files
from tvm_rnn.tuning.counting import device_for

_SHARE_FOR_BUILDING = 0.08  # of the budget, kept for building and verifying the library


def tune(
    model: str, seconds: float, started: float, plot: str | None, output: str | None, input: str | None, **options: Any
) -> Report:
    check_plot(plot)
    size = options.pop("size")
    source, seconds = tvm_rnn.read(model, size), arguments.positive("seconds", seconds)
    device, cluster, tolerance, log, trials = map(options.pop, ("device", "cluster", "tolerance", "log", "trials"))
    target = options["target"] = choose_target(options["target"], device, options.pop("os"), cluster)
    device = device_for(target, device)
    if output:
        pipeline.destination(output)
        pipeline.check_suffix(output, target)
    manifest = _manifest(source, options)
    given = read_input(input) if input else None
    given = Feed(given, manifest).arrays() if isinstance(given, Sound) else given
    inputs = None if given is None else named(given, manifest, state_inputs(manifest))
    left = max(seconds * (1 - _SHARE_FOR_BUILDING * bool(output)) - (time.monotonic() - started), 0.01)
    layers = tvm_rnn.tune(
        source, device, left, trials=trials, tolerance=tolerance, inputs=inputs, cluster=cluster, log=log, **options
    )
    if plot:
        (_draw_mixes if tolerance else _draw_trials)(plot, layers)
    if target.is_bare:
        manifest |= {"memory": layers[0]["model"]["memory"]["after"]}
    lines = [*_lines(layers), *([] if tolerance or options["precision"] else hint_lines(manifest))]
    if not output:
        return Report(layers, [*lines, *state_lines(layers[0]["model"].get("states", []))])
    options["precision"] = "auto" if tolerance else options["precision"]
    path = tvm_rnn.build(source, output, log=log, **options)
    with files.scratch_folder() as scratch:
        is_loadable = target.is_bare or not is_archive(path.name)
        loadable = path if is_loadable else tvm_rnn.build(source, scratch / "m.so", log=log, **options)
        check = verify(model, str(loadable), input, {}, tolerance, device, None, options["outputs"], size)
    layers[0]["model"] |= {"library": str(path), "verified": check.data}
    lines += ["", *check.lines, f"wrote {path} and {path.with_suffix('.h')}"]
    return Report(layers, lines, check.failure, library.read(path).manifest.get("notes", []))


def _manifest(source: Model, options: Mapping[str, Any]) -> dict[str, Any]:
    checked = replace(checked_options(**options), precision=None)
    with pipeline.explained(source, checked):
        return pipeline.schedule(pipeline.program_of(source, checked), checked, []).manifest


def _lines(layers: list[dict[str, Any]]) -> list[str]:
    """Each step's gain, and then their product. Times are in microseconds, as `bench` gives them."""
    model = layers[0]["model"]
    is_counted = layers[0]["origin"] == "counted"
    unit = "instructions" if is_counted else "estimated us" if "megahertz" in model else "us"

    def row(name: str, detail: object, before: float, after: float) -> tuple[object, ...]:
        if is_counted:
            return name, detail, f"{before:,.0f}", f"{after:,.0f}", f"{after / before - 1:+.1%}"
        scale = 1 / model["megahertz"] if "megahertz" in model else 1e6
        return name, detail, f"{before * scale:,.2f}", f"{after * scale:,.2f}", f"{before / after:.2f}x"

    costs = f"before, {unit}", f"after, {unit}", "change" if is_counted else "speed-up"
    kernels = [row(k["name"], len(k["trials"]), k["before"], k["after"]) for k in (*layers, *model["fused"])]
    lines = table([("kernel", "trials", *costs), *kernels])
    narrowed = model["before"] / model.get("gain", 1)
    steps = [row("schedules", "default to tuned", narrowed, model["after"])]
    if "tolerance" in model:
        lines = [*_precision_lines(model), "", "schedules, for each kernel alone and at those precisions:", *lines]
        steps.insert(0, row("precisions", "float32 to chosen", model["before"], narrowed))
        steps.append(row("together", "", model["before"], model["after"]))
    lines += ["", *table([("a whole call", "", *costs), *steps])]
    if "megahertz" in model:
        lines.append(f"the device is emulated, so times are estimated for one core at {model['megahertz']:,} MHz")
    if is_counted:
        lines += ["instructions are counted on the emulator, and are not cycles", "", *_memory_lines(**model["memory"])]
    return lines


def _memory_lines(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    rows = [
        (name, f"{before[key]:,}", f"{after[key]:,}", f"{before[key] - after[key]:,}")
        for name, key in (("flash", "flash"), ("RAM", "ram"))
        if key in before
    ]
    return table([("memory", "before, bytes", "after, bytes", "saved"), *rows])


def _precision_lines(model: Mapping[str, Any]) -> list[str]:
    lines = table([("layer", "precision"), *model["precisions"].items()])
    if set(model["precisions"].values()) <= {FP32.precision}:
        better = "cheaper in flash and instructions" if "memory" in model else "faster"
        lines.append(f"nothing {better} than float32 stays within {model['tolerance']:g}, so every layer keeps that")
    names = ", ".join(model["outputs"])
    return [*lines, f"the largest error in {names} is {model['error']:.3g}, of {model['tolerance']:g} allowed"]


def _draw_trials(path: str, layers: list[dict[str, Any]]) -> None:
    cost = "instructions" if layers[0]["origin"] == "counted" else "time"
    with chart(path, "trial", f"{cost} relative to the default") as axes:
        for kernel in layers:
            ratios = [ratio for ratio in kernel["trials"] if ratio is not None]
            (line,) = axes.plot(list(accumulate(ratios, min)), drawstyle="steps-post", label=kernel["name"])
            axes.plot(ratios, ".", color=line.get_color(), alpha=0.4)


def _draw_mixes(path: str, layers: list[dict[str, Any]]) -> None:
    model = layers[0]["model"]
    cost = "flash" if layers[0]["origin"] == "counted" else "time"
    with chart(path, f"{cost} relative to float32", "largest error") as axes:
        for label, size in ("tried", 25), ("chosen", 100):
            mixes = [mix for mix in model["mixes"] if label == "tried" or mix["precisions"] == model["precisions"]]
            axes.scatter([mix[cost] for mix in mixes], [mix["error"] for mix in mixes], size, label=label)
        axes.axhline(model["tolerance"], color="black", linewidth=1, label="tolerance")
        axes.set_yscale("symlog", linthresh=model["tolerance"] / 100)
        axes.set_ylim(bottom=0)
