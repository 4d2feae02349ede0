"""Integers that stand for real numbers, as (x - zero point) * scale.

A scale or zero point is one number, or one for each position along `axis`. With `block`, it has the tensor's rank, and
that many neighbours along `axis` share each of its values. A zero point of None is 0.
"""

from typing import Any

import numpy as np

from tvm_rnn.model import arithmetic, indexing, shaping
from tvm_rnn.model.refusals import UnsupportedError
from tvm_rnn.model.sizes import equals
from tvm_rnn.model.tensor import Tensor
from tvm_rnn.ops.base import replaced
from tvm_rnn.ops.movement import Gather


def dequantise(x: Tensor, scale: Any, zero_point: Any, axis: int = 0, block: int = 0) -> Tensor:
    """As float32."""
    x.graph.is_quantised = True
    rows, is_uniform = x.made_by(Gather), all(value is None or _is_one_number(value) for value in (scale, zero_point))
    if rows and is_uniform and rows.operands[0].array is not None:  # a table of real numbers makes an embedding layer
        table = dequantise(rows.operands[0], scale, zero_point)
        with x.graph.labelled(*rows.label):
            return x.graph.apply(rows.op, [table, *rows.operands[1:]], x.shape)
    return centred(x, zero_point, axis, block) * _spread(scale, x, axis, block)


def _is_one_number(value: Any) -> bool:
    return equals(shaping.elements(value), 1) if isinstance(value, Tensor) else np.size(value) == 1


def centred(x: Tensor, zero_point: Any, axis: int = 0, block: int = 0, dtype: str = "float32") -> Tensor:
    """x - zero point, in a type that holds it."""
    x = x.graph.cast(x, dtype)
    if zero_point is None or shaping.is_zero(zero := _spread(zero_point, x, axis, block, dtype)):
        return x
    return x - zero


def quantise(x: Tensor, scale: Any, zero_point: Any, dtype: str, axis: int = 0, block: int = 0) -> Tensor:
    """Halves round to even, and what does not fit saturates."""
    graph = x.graph
    if dtype not in ("int8", "uint8", "int16", "uint16", "int32"):
        raise UnsupportedError(f"with {dtype} values")
    graph.is_quantised = True
    steps = graph.map("round", graph.cast(x, "float32") / _spread(scale, x, axis, block))
    steps = steps if zero_point is None else steps + _spread(zero_point, x, axis, block)
    highest = min(np.iinfo(dtype).max, 2**31 - 128)  # the last int32 that is a float32
    return graph.cast(arithmetic.clip(steps, np.iinfo(dtype).min, highest), dtype)


def _spread(value: Any, x: Tensor, axis: int, block: int, dtype: str = "float32") -> Tensor:
    """A scale or zero point, ready to broadcast against x."""
    graph = x.graph
    value = graph.cast(value, dtype) if isinstance(value, Tensor) else graph.constant(value, dtype)
    if _is_one_number(value):
        return shaping.reshape(value, [])
    size = x.shape[axis := shaping.axis_in(x.ndim, axis)]
    if not block:
        return shaping.along(shaping.conform(value, [size], "scales and zero points"), axis, x.ndim)
    shaping.conform(value, replaced(x.shape, axis, (size + block - 1) // block), "scales and zero points")
    owners = graph.map("floor_divide", shaping.arange(graph, 0, size), block)
    return indexing.gather(value, axis, [owners])
