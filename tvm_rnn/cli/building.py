"""`build`."""

from collections.abc import Mapping
from typing import Any

import tvm_rnn
from tvm_rnn.cli.inspecting import built_for, layer_lines, memory_lines, stream_lines
from tvm_rnn.cli.report import Report
from tvm_rnn.runtime import library
from tvm_rnn.schedules.weights.formats import FP32
from tvm_rnn.target import microcontrollers

_BEYOND_CACHE = 64_000  # weights. In float32, they overflow a small core's second cache.
_MUCH_FLASH = 64_000  # bytes of weights


def build(model: str, output: str, size: float, **options: Any) -> Report:
    path = tvm_rnn.build(tvm_rnn.read(model, size), output, **options)
    manifest, header = library.read(path).manifest, path.with_suffix(".h")
    summary = f"wrote {path} and {header} for {built_for(manifest)}, in {manifest['precision']}"
    lines = [*layer_lines(manifest), *stream_lines(manifest), *memory_lines(manifest), *hint_lines(manifest), summary]
    return Report({"library": str(path), "header": str(header), **manifest}, lines, notes=manifest.get("notes", []))


def hint_lines(manifest: Mapping[str, Any]) -> list[str]:
    """Suggests narrower weights for a large layer with few rows, whose time goes into reading them."""
    if manifest["target"]["os"] == microcontrollers.SYSTEM:
        return _flash_hint(manifest)

    def is_bound(workload: Mapping[str, Any], work: int) -> bool:
        few = ("one", "few") if workload["operator"] == "dense" else ("one", "few", "any")
        return work >= _BEYOND_CACHE and workload["batch"] in few and workload["operator"] != "embedding"

    bound = [layer for layer in manifest["layers"] if is_bound(layer["workload"], layer["work"])]
    if manifest["precision"] != FP32.precision or not bound:
        return []
    name = max(bound, key=lambda layer: layer["work"])["name"]
    return [
        f"{name} is bound by reading its weights: `tune --tolerance ERROR --input IN.npz` finds how far they can shrink"
    ]


def _flash_hint(manifest: Mapping[str, Any]) -> list[str]:
    """On a microcontroller, narrower weights save flash whatever the layer."""
    memory = manifest.get("memory")  # only a linked archive has it
    if manifest["precision"] != FP32.precision or not memory or memory["weights"] < max(_MUCH_FLASH, memory["code"]):
        return []
    return ["the weights take most of the flash: `tune --tolerance ERROR --input IN.npz` finds how far they can shrink"]
