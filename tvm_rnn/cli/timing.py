"""`bench`."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import tvm_rnn
from tvm_rnn import loading
from tvm_rnn.cli.feeding import Arrays, Feed
from tvm_rnn.cli.report import Report, table
from tvm_rnn.cli.running import made_up_inputs, named, read_input
from tvm_rnn.cli.sound import Sound
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.runtime.call import Call
from tvm_rnn.runtime.inputs import checked_inputs
from tvm_rnn.runtime.net import open_library
from tvm_rnn.runtime.stream import usual_call
from tvm_rnn.support import arguments
from tvm_rnn.support.files import is_model, scratch_folder


def bench(
    library: str, input: str | None, shapes: Any, runs: int | None, budget: float | None, **options: Any
) -> Report:
    if runs is not None and not 0 < runs <= 10**7:
        raise mismatch("--runs", "a number from 1 to 10,000,000", runs)
    if input and shapes:
        raise mismatch("--input and --shapes", "at most one of them", "both")
    budget = arguments.optional_positive("--budget", budget)
    if budget is not None and _counts_instructions(options["device"]):
        raise Error(f"--budget is a time, but {options['device']} only counts instructions: leave it out")
    with _built(library, shapes, options["device"], options.pop("size")) as path:
        data, lines, *_ = measured(path, read_input(input) if input else None, shapes, runs, **options)
    if budget is None:
        return Report(data, lines)
    what = "an estimated call with cold caches" if "estimate" in data else "the worst call"
    worst = (data["estimate"]["cold_us"] if "estimate" in data else data["worst_us"]) / 1000
    verdict = f"{what} takes {worst:,.3f} ms, {worst / budget:.0%} of the budget of {budget:g} ms"
    data["budget"] = {"ms": budget, "worst_ms": worst, "met": bool(worst <= budget)}
    return Report(data, [*lines, verdict], verdict * bool(worst > budget))


def _counts_instructions(device: str) -> bool:
    return device.lower().startswith("emulator:cortex-m")


@contextmanager
def _built(file: str, shapes: Mapping[str, Any], device: str, size: float) -> Iterator[Path]:
    if not is_model(file):
        yield Path(file)
        return
    with scratch_folder() as folder:
        name = "model.a" if _counts_instructions(device) else "model.so"
        yield tvm_rnn.build(tvm_rnn.read(file, size), folder / name, device=device, shapes=shapes)


def measured(
    library: Path,
    given: Arrays | Sound | None,
    shapes: Mapping[str, Any],
    runs: int | None,
    device: str,
    cluster: str | None,
    layers: bool = False,
) -> Report:
    loaded = open_library(library, lambda: loading.connect(device, cluster))
    with closing(loaded.session):
        manifest = loaded.manifest
        if layers and not manifest["stages"]:
            raise Error(f"{library} is from an older tvm_rnn, which kept no times by layer: build it again")
        if isinstance(given, Sound):
            calls = Feed(given, manifest).calls()
            given = calls[(len(calls) - 1) // 2]  # a recording often starts and ends in silence
        inputs = checked_inputs(
            manifest["inputs"], named(given, manifest) if given else made_up_inputs(manifest, shapes)
        )
        call = usual_call(loaded, inputs)
        core = getattr(loaded.session, "core", "") if getattr(loaded.session, "emulated", False) else ""
        data: dict[str, Any] = {"device": device, "emulated": bool(core)}
        if _counts_instructions(device):
            return _counted(call, data, core, layers)
        if core:  # QEMU's own time says nothing about the core that it stands for
            data["estimate"], lines, shares = _estimate(library, inputs, core, manifest["threads"], layers)
            median = data["estimate"]["warm_us"]
        else:
            runs = runs or int(np.clip(1 / max(min(call.time(1, 2)), 1e-9), 10, 10_000))
            median, p99, worst = np.percentile(call.time(1, runs), [50, 99, 100]) * 1e6
            shares = call.shares(runs) if layers else {}
            data |= {"runs": runs, "median_us": median, "p99_us": p99, "worst_us": worst}
            lines = [f"median {median:,.1f} us, p99 {p99:,.1f} us, over {runs:,} runs on {device}"]
    if layers:
        data["layers"], rows = _by_layer(shares, "us", median, ",.1f")
        lines = [*table([("layer", "estimated us" if core else "us", "share"), *rows]), *lines]
    return Report(data, lines)


def _by_layer(
    shares: Mapping[str, float], unit: str, total: float, form: str
) -> tuple[list[dict[str, Any]], list[tuple[str, ...]]]:
    """For --json, and for a table."""
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    layers: list[dict[str, Any]] = [
        {"name": name or "(the call)", unit: share * total, "share": share} for name, share in ranked if share
    ]
    return layers, [(layer["name"], format(layer[unit], form), f"{layer['share']:.1%}") for layer in layers]


def _counted(call: Call, data: dict[str, Any], core: str, layers: bool) -> Report:
    data["instructions"] = count = call.instructions()
    lines = [
        f"{count:,} instructions a call, counted on an emulated {core}",
        "instructions are not cycles: the time depends on the core, and on the chip's memory",
    ]
    if layers:
        data["layers"], rows = _by_layer(call.shares(1), "instructions", count, ",.0f")
        lines = [*table([("layer", "instructions", "share"), *rows]), *lines]
    return Report(data, lines)


def _estimate(
    library: Path, inputs: Mapping[str, np.ndarray], core: str, threads: int, layers: bool
) -> tuple[dict[str, Any], list[str], dict[str, float]]:
    from tvm_rnn import estimator  # it brings in TVM, which a board that only runs libraries may lack

    with estimator.trace_library(library, inputs, core) as trace:
        warm, cold = (estimator.price_call(trace, core, cold) for cold in (False, True))
    data = {
        "core": core,
        "table": warm.table,
        "borrowed": warm.borrowed,
        "board": warm.board,
        "megahertz": warm.megahertz,
        "warm_us": warm.microseconds,
        "cold_us": cold.microseconds,
        "warm_cycles": warm.cycles,
        "cold_cycles": cold.cycles,
    }
    lines = [
        f"estimated, not measured, for one {warm.table} core at {warm.megahertz:,} MHz ({warm.board}):",
        f"{warm.microseconds:,.1f} us a call with warm caches, {cold.microseconds:,.1f} us with cold caches",
    ]
    if warm.borrowed:
        lines.append(f"{core} has no table of its own, and borrows that of {warm.table}")
    if threads > 1:
        lines.append(f"the library was built for {threads} threads, but an estimate is for one")
    cycles = estimator.by_layer(library, inputs, core) if layers else {}
    return data, lines, {name: own / sum(cycles.values()) for name, own in cycles.items()}
