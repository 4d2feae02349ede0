"""What each Input layer takes. ncnn treats the sizes in the file as a hint, and they are often absent."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm_rnn.frontends.ncnn.elementwise import FORMULAS
from tvm_rnn.frontends.ncnn.param import Layer
from tvm_rnn.frontends.ncnn.weights import GATES

_KEEP_SHAPE = {*FORMULAS, "Split", "Noop", "Softmax", "LayerNorm", "PReLU", "Eltwise"}
_KEEP_ROWS = {*_KEEP_SHAPE, "InnerProduct", "Gemm", "Concat", "Slice", "BinaryOp"}


class Spec(NamedTuple):
    shape: Sequence[int | str]  # empty if unknown
    dtype: str = "float32"


def infer(layers: Sequence[Layer]) -> dict[str, Spec]:
    specs: dict[str, Spec] = {}
    for layer in layers:
        if layer.kind == "Input":
            taken = any("steps" in spec.shape for spec in specs.values())
            name = layer.outputs[0]
            specs[name] = _spec(layers, name, layer.shape(), f"{name}_steps" if taken else "steps")
    return specs


def _spec(layers: Sequence[Layer], blob: str, stated: list[int], steps: str) -> Spec:
    direct = list(_consumers(layers, blob, _KEEP_SHAPE))
    for layer, position in direct:
        if layer.kind == "Embed":
            return Spec([steps], "int64")
        if layer.kind == "LegacyRNN":
            return Spec([steps] if position else [steps, layer.arrays["weight_xh"].shape[1]])
        if layer.kind in GATES:
            directions, _, width = layer.arrays[("weight", "hidden", "bias")[position]].shape
            return Spec([directions if position else steps, width])
    if len(stated) == 2 and any(
        layer.kind in GATES and not position for layer, position in _consumers(layers, blob, _KEEP_ROWS)
    ):
        return Spec([steps, stated[1]])
    widths = [layer.arrays["weight"].shape[1] for layer, _ in direct if layer.kind in ("InnerProduct", "Gemm")]
    return Spec([steps, widths[0]] if widths and not stated else stated)


def _consumers(layers: Sequence[Layer], blob: str, through: set[str]) -> Iterator[tuple[Layer, int]]:
    """Each layer that reads a blob, directly or behind layers of the given kinds, and at which of its inputs."""
    reached = {blob}
    for layer in layers:
        for position, name in enumerate(layer.inputs):
            if name in reached:
                yield layer, position
                if layer.kind in through or (layer.kind == "BinaryOp" and len(layer.inputs) == 1):
                    reached.update(layer.outputs)
