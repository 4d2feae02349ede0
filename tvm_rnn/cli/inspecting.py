"""`inspect`."""

import reprlib
import shlex
from pathlib import Path
from typing import Any

from tvm_rnn.cli.report import Report, table
from tvm_rnn.errors import shape_text
from tvm_rnn.runtime import library
from tvm_rnn.support.files import is_model
from tvm_rnn.support.rates import known_rate


def inspect(file: str, **options: Any) -> Report:
    manifest = _manifest_of_model(file, **options) if is_model(file) else library.read(Path(file)).manifest
    lines = [f"target: {built_for(manifest)}, {manifest['precision']}, {manifest['threads']} thread(s)"]
    lines += [f"sample rate: {rate} Hz"] if (rate := known_rate(manifest)) else []
    lines += [f"loudness: {manifest['loudness']:.2f} dB"] if "loudness" in manifest else []
    for side in "inputs", "outputs", "states":
        rows = [
            (t["name"], t["dtype"], shape_text(t["shape"]), "optional" * bool(t.get("optional")))
            for t in manifest[side]
        ]
        lines += [f"{side}:", *table(rows, "  ")] if rows else []
    if fixed := [(t["name"], t["dtype"], reprlib.repr(t["value"])) for t in manifest.get("values", [])]:
        lines += ["values:", *table(fixed, "  ")]
    if swappable := manifest.get("parameters"):
        listed = [(w["name"], shape_text(w["shape"]), f"from {w['start']}") for w in swappable["weights"]]
        lines += [
            f"swappable: {swappable['count']} parameters, fingerprint {swappable['fingerprint']}",
            *table(listed, "  "),
        ]
    refusal = filter(None, [manifest["stream_refusal"]])
    lines += [*layer_lines(manifest), *stream_lines(manifest), *refusal, *memory_lines(manifest)]
    return Report(manifest, lines, notes=manifest.get("notes", []))


def built_for(manifest: dict[str, Any]) -> str:
    cores, target = " or else ".join(variant["core"] for variant in manifest["variants"]), manifest["target"]
    system = "no operating system" if target["os"] == "none" else f"{target['architecture']}, {target['os']}"
    return f"{cores} ({system})"


def layer_lines(manifest: dict[str, Any]) -> list[str]:
    keys = "operator", "widths", "precision"
    schedules = map(", ".join, zip(*(variant["schedules"] for variant in manifest["variants"]), strict=False))
    layers = zip(manifest["layers"], schedules, strict=False)
    rows = [(layer["name"], *map(layer["workload"].get, keys), _density(layer), schedule) for layer, schedule in layers]
    return ["layers:", *table([("name", *keys, "density", "schedule"), *rows], "  ")] if rows else []


def _density(layer: dict[str, Any]) -> str:
    return f"{layer['density']:.2f}" if "density" in layer else "-"  # older libraries do not say


def stream_lines(manifest: dict[str, Any]) -> list[str]:
    if stream := manifest["stream"]:
        time = ", ".join(f"axis {axis} of {name}" for name, axis in stream["inputs"].items())
        rows = [
            (name, "so far" if lag["axis"] is None else f"axis {lag['axis']}", f"delay {lag['delay']}")
            for name, lag in stream["outputs"].items()
        ]
        return [f"stream: along {time}, in multiples of {stream['stride']} frame(s)", *table(rows, "  ")]
    if pairs := manifest["carry"] or manifest["likely_carry"]:
        words = shlex.join(f"{output}={name}" for output, name in pairs.items())
        return [f"carried: {words}" if manifest["carry"] else f"likely state wiring: --carry {words}"]
    return []


def memory_lines(manifest: dict[str, Any]) -> list[str]:
    """Only a microcontroller's archive records them."""
    if not (memory := manifest.get("memory")):
        return []

    def total(key: str, *parts: str) -> str:
        return f"{memory[key]:,} bytes = " + " + ".join(f"{memory[part]:,} {part}" for part in parts)

    lines = [f"flash: {total('flash', 'code', 'weights')}"]
    if "ram" in memory:
        call = ", ".join(f"{name}={size}" for name, size in memory["dims"].items())
        lines.append(f"RAM: {total('ram', 'workspace', 'state', 'stack')}" + f", for a call with {call}" * bool(call))
    else:
        free = ", ".join(manifest["dims"])
        lines.append(
            f"RAM: {memory['stack']:,} bytes of stack, and more that depends on {free}: fix them with --shapes"
        )
    if "packed" in memory:
        lines.append(f"RAM to swap: {memory['packed']:,} bytes a set, and {memory['pack_workspace']:,} while packing")
    return lines


def _manifest_of_model(file: str, target: Any, log: Any, size: float, **given: Any) -> dict[str, Any]:
    """What `build` would record. The compiler is imported only here, as a board may not have it."""
    from tvm_rnn import frontends
    from tvm_rnn.compiler import options, pipeline

    model = frontends.read(file, size)
    checked = options.checked_options(options.choose_targets(target, None), **given)
    return pipeline.manifest_of(model, checked, log)
