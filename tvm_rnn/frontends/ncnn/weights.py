"""The .bin file: which arrays each layer stores there, and how they are encoded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tvm_rnn import limits
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.frontends.ncnn.param import Layer

GATES = {"RNN": "h", "GRU": "rzn", "LSTM": "ifog"}
_FLOAT_TAGS = {0: "<f4", 0x0002C056: "<f4", 0x01306B47: "<f2"}
_INT8_TAG = 0x000D4B38

Arrays = dict[str, np.ndarray]


def attach(layers: Sequence[Layer], path: Path, data: bytes) -> list[Layer]:
    """The layers with their arrays. The two generations of RNN can look alike: the right one uses up the file."""
    if any(map(_may_be_legacy, layers)):
        try:
            return _Reader(path, data).all(layers)
        except Error:
            layers = [replace(layer, kind="LegacyRNN") if _may_be_legacy(layer) else layer for layer in layers]
    return _Reader(path, data).all(layers)


def _may_be_legacy(layer: Layer) -> bool:
    if (layer.kind, len(layer.inputs), len(layer.outputs)) != ("RNN", 2, 1) or layer.values.keys() & {2, 8}:
        return False
    units = layer.integer(0, low=1)
    rest = layer.integer(1) - units**2
    return rest > 0 and rest % (2 * units) == 0


class _Reader:
    layer: Layer

    def __init__(self, path: Path, data: bytes) -> None:
        self.path, self.data, self.position = path, data, 0

    def all(self, layers: Sequence[Layer]) -> list[Layer]:
        result = []
        for self.layer in layers:
            stored = _STORED.get(self.layer.kind)
            result.append(replace(self.layer, arrays=stored(self.layer, self) if stored else {}))
        if self.position != len(self.data):
            raise mismatch(f"{self.path} is too long for its .param file", f"{self.position} bytes", len(self.data))
        return result

    def raw(self, *shape: int, dtype: str = "<f4") -> np.ndarray:
        count, start = math.prod(shape), self.position
        limits.check(f"the weights of {self.layer}", count, limits.TENSOR_ELEMENTS)
        self.position += (count * np.dtype(dtype).itemsize + 3) // 4 * 4
        if self.position > len(self.data):
            raise mismatch(
                f"{self.path} is too short for {self.layer}", f"at least {self.position} bytes", len(self.data)
            )
        return np.frombuffer(self.data, dtype, count, start).reshape(shape)

    def tagged(self, *shape: int, int8: bool = False) -> np.ndarray:
        tag = int(self.raw(dtype="<u4"))
        if int8 != (tag == _INT8_TAG):
            expected = "int8 values" if int8 else "floats, as it has no scale"
            raise mismatch(f"the weights of {self.layer} in {self.path}", expected, f"the tag {tag:#010x}")
        if int8 or tag in _FLOAT_TAGS:
            return self.raw(*shape, dtype=_FLOAT_TAGS.get(tag, "i1")).astype(np.float32)
        return self.raw(256)[self.raw(*shape, dtype="u1")]


def _width(layer: Layer, key: int, rows: int) -> int:
    size = layer.integer(key, low=1)
    if size % rows:
        raise layer.wrong(key, f"a multiple of {rows}")
    return size // rows


def _embed(layer: Layer, reader: _Reader) -> Arrays:
    width, rows, int8 = layer.integer(0, low=1), layer.integer(1, low=1), bool(layer.integer(18))
    if layer.integer(3) != rows * width:
        raise layer.wrong(3, rows * width)
    arrays = {"weight": reader.tagged(rows, width, int8=int8)}
    if layer.integer(2):
        arrays["bias"] = reader.raw(width)
    if int8:
        with np.errstate(all="ignore"):
            arrays["weight"] *= 1 / reader.raw()
    return arrays


def _inner_product(layer: Layer, reader: _Reader) -> Arrays:
    rows = layer.integer(0, low=1)
    weight = reader.tagged(rows, _width(layer, 2, rows))
    return {"weight": weight, "bias": reader.raw(rows)} if layer.integer(1) else {"weight": weight}


def _gemm(layer: Layer, reader: _Reader) -> Arrays:
    rows, width = layer.integer(8, low=1), layer.integer(9, low=1)
    arrays = {"weight": reader.tagged(rows, width) if layer.integer(3) else reader.tagged(width, rows).T}
    if layer.integer(6) and layer.integer(10, low=-1) != -1:
        arrays["bias"] = np.resize(reader.tagged(rows if layer.integer(10) else 1), rows)
    return arrays


def _recurrent(layer: Layer, reader: _Reader) -> Arrays:
    width, directions = layer.integer(0, low=1), 2 if layer.integer(2, high=2) == 2 else 1
    units = layer.integer(3, width, low=1)
    rows = len(GATES[layer.kind]) * units
    arrays = {
        "weight": reader.tagged(directions, rows, _width(layer, 1, directions * rows)),
        "bias": reader.tagged(directions, 1 if layer.kind == "RNN" else 4, units),
        "hidden": reader.tagged(directions, rows, width),
    }
    return arrays if units == width else arrays | {"projection": reader.tagged(directions, width, units)}


def _legacy_rnn(layer: Layer, reader: _Reader) -> Arrays:
    units = layer.integer(0)
    width = (layer.integer(1) - units**2) // 2 // units
    return {
        "weight_hh": reader.raw(units, width),
        "weight_xh": reader.raw(units, width),
        "weight_ho": reader.raw(units, units),
        "bias_h": reader.raw(units),
        "bias_o": reader.raw(units),
    }


def _memory_data(layer: Layer, reader: _Reader) -> Arrays:
    return {"data": (reader.raw if layer.integer(21, 1, high=1) else reader.tagged)(*layer.shape() or [1])}


def _layer_norm(layer: Layer, reader: _Reader) -> Arrays:
    return {name: reader.raw(layer.integer(0, low=1)) for name in ("gamma", "beta") if layer.integer(2, 1)}


_STORED: dict[str, Callable[[Layer, _Reader], Arrays]] = {
    "Embed": _embed,
    "InnerProduct": _inner_product,
    "Gemm": _gemm,
    **dict.fromkeys(GATES, _recurrent),
    "LegacyRNN": _legacy_rnn,
    "MemoryData": _memory_data,
    "LayerNorm": _layer_norm,
    "PReLU": lambda layer, reader: {"slope": reader.raw(layer.integer(0, low=1))},
}
