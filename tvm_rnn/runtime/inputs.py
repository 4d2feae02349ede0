"""Checks the caller's arrays against a library's manifest."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tvm_rnn.errors import Error, mismatch, one_of, shape_text

Spec = Mapping[str, Any]


def state_inputs(manifest: Mapping[str, Any]) -> list[str]:
    """The names of the inputs that a stream supplies after its first call."""
    return [spec["name"] for spec in manifest["inputs"] if spec["state"]]


def checked_inputs(specs: Sequence[Spec], inputs: Any, supplied: Collection[str] = ()) -> dict[str, np.ndarray]:
    """The inputs in the model's order and types. Those in `supplied` come from elsewhere, so they may be absent."""
    names = [spec["name"] for spec in specs]
    if not isinstance(inputs, Mapping):
        raise mismatch("inputs", f"a dict of arrays by name ({', '.join(names)})", type(inputs).__name__)
    for name in inputs:
        if name not in names:
            raise mismatch("input name", one_of(names), repr(name))
    arrays = {}
    for spec, name in zip(specs, names, strict=True):
        if inputs.get(name) is not None:
            arrays[name] = converted(f"input {name!r}", inputs[name], spec["dtype"])
        elif not spec["optional"] and name not in supplied:
            raise mismatch(f"input {name!r}", f"an array of shape {shape_text(spec['shape'])}", "none")
    return arrays


def converted(thing: str, value: Any, dtype: str) -> np.ndarray:
    """Floats of any width stand for floats, and integers for integers. No value ever wraps."""
    wanted = np.dtype(dtype)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise mismatch(thing, f"an array of {dtype}", f"a {type(value).__name__} that is not one ({error})") from None
    if array.dtype == wanted:
        return array
    kinds = "iu" if wanted.kind in "iu" else wanted.kind
    untyped = isinstance(value, list | tuple | int) and (
        array.dtype.kind in "iub" or not array.size
    )  # such as [0, 1, 1]
    if array.dtype.kind not in kinds and not (untyped and wanted.kind != "b"):
        raise mismatch(f"the dtype of {thing}", dtype, array.dtype)
    if array.size and kinds == "iu":
        low, high, limits = int(array.min()), int(array.max()), np.iinfo(wanted)
        if wanted == np.int64 and high > limits.max:
            array = np.minimum(array, limits.max)  # beyond any table either way
        elif low < limits.min or high > limits.max:
            raise mismatch(thing, f"values that fit in {dtype}", low if low < limits.min else high)
    with np.errstate(over="ignore"):
        return array.astype(wanted)


def free_sizes(specs: Sequence[Spec], shapes: Mapping[str, tuple[int, ...]], role: str = "input") -> dict[str, int]:
    """The value that these shapes give to each free dimension."""
    sizes: dict[str, int] = {}
    for spec in specs:
        if (shape := shapes.get(spec["name"])) is None:
            continue
        expected = [sizes.get(dim, dim) for dim in spec["shape"]]
        pairs = zip(spec["shape"], shape, strict=True)
        if len(shape) != len(expected) or any(
            size != (sizes.setdefault(dim, size) if isinstance(dim, str) else dim) for dim, size in pairs
        ):
            raise mismatch(f"the shape of {role} {spec['name']!r}", shape_text(expected), list(shape))
    return sizes


def all_sizes(manifest: Spec, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The value of every free dimension, in the library's order, for inputs of these shapes."""
    sizes = free_sizes(manifest["inputs"], shapes)
    for rule in manifest["implied"]:
        if isinstance(size := sizes.get(rule["equals"], rule["equals"]), int):
            sizes.setdefault(rule["dim"], size)
    for dim in manifest["dims"]:
        if dim not in sizes:
            owner = next(spec["name"] for spec in manifest["inputs"] if dim in spec["shape"])
            raise Error(
                f"the size of {dim!r} is unknown: pass the input {owner!r}, or fix it with `shapes` when building"
            )
    return {dim: sizes[dim] for dim in manifest["dims"]}
