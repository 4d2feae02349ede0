"""One library, bound to buffers for one set of input shapes."""

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tvm_rnn.errors import Error, mismatch
from tvm_rnn.runtime import inputs as checks
from tvm_rnn.runtime.library import FIRST_CHECK, STATUS_TEXTS
from tvm_rnn.runtime.session import Memory, Module, Session

# Copying a small array costs less than asking NumPy for its address. Larger ones are used in place.
_LARGEST_COPY = 32 * 1024

ALONE, START, RESUME = range(3)  # what a call does with a stream's state


class Loaded(NamedTuple):
    session: Session
    module: Module
    manifest: dict[str, Any]


class Held(NamedTuple):
    """A tensor that stays on the device from call to call."""

    memory: Memory
    handle: Any
    shape: tuple[int, ...]


class _InPlace:
    """Stands in for a buffer by passing the address of the caller's array, or of a new one that becomes the caller's."""

    def __init__(self, arguments: list[Any], position: int) -> None:
        self._arguments, self._position = arguments, position
        self.array: Any = None

    def __setitem__(self, everything: Any, array: np.ndarray) -> None:
        flags = array.flags
        self.array = array if flags.c_contiguous and flags.aligned else np.array(array, order="C")
        self._arguments[self._position] = self.array.ctypes.data

    def copy(self) -> np.ndarray:
        array, self.array = self.array, None
        return array


class Call:
    """`feed`, then `run`. In between calls it keeps no array of the caller's."""

    def __init__(self, loaded: Loaded, shapes: Mapping[str, tuple[int, ...]], sizes: Mapping[str, int]) -> None:
        self._loaded, manifest = loaded, loaded.manifest
        self._dims, dims_handle = loaded.session.allocate((len(sizes) + 2,), "int64")  # then room for a fault
        self._dims[...] = np.array([*sizes.values(), 0, 0], np.int64)
        self.bytes, (expected, self.output_shapes, self.state_shapes) = self._plan(dims_handle, sizes)
        for name, found in shapes.items():
            if found != expected[name]:
                raise mismatch(f"the shape of input {name!r}", list(expected[name]), list(found))
        self._function = loaded.module.function("run")
        self._workspace, workspace_handle = loaded.session.allocate((self.bytes,), "uint8")
        self.arguments: list[Any] = [ALONE, dims_handle, workspace_handle]
        self.positions = {spec["name"]: position for position, spec in enumerate(manifest["inputs"], 3)}

        self._feeds, self.results = [], {}
        self._borrowed: list[_InPlace] = []
        self._fresh: list[tuple[_InPlace, tuple[int, ...], str]] = []
        for spec in manifest["inputs"]:
            if (shape := shapes.get(spec["name"])) is None:
                self.arguments.append(None)
                continue
            memory = self._bind(shape, spec["dtype"])
            self._feeds.append((spec["name"], shape, np.dtype(spec["dtype"]), memory))
            self._borrowed += [memory] if isinstance(memory, _InPlace) else []
        for spec, shape in zip(manifest["outputs"], self.output_shapes.values(), strict=True):
            memory = self.results[spec["name"]] = self._bind(shape, spec["dtype"])
            self._fresh += [(memory, shape, spec["dtype"])] if isinstance(memory, _InPlace) else []
        self._results = list(self.results.items())

    def _plan(self, dims: Any, sizes: Mapping[str, int]) -> tuple[int, list[dict[str, Any]]]:
        """Asks the library for its workspace's bytes, and the shapes of its inputs, outputs and states."""
        session, module, manifest = self._loaded
        sides = manifest["inputs"], manifest["outputs"], manifest["states"]
        count = 1 + sum(len(spec["shape"]) for side in sides for spec in side)
        answer, handle = session.allocate((count,), "int64")
        if status := module.function("plan")(dims, handle):
            raise Error(
                f"{STATUS_TEXTS[status]}: {', '.join(f'{dim} = {size}' for dim, size in sizes.items()) or 'as built'}"
            )
        values = iter(answer.copy().tolist())
        return next(values), [
            {spec["name"]: tuple(islice(values, len(spec["shape"]))) for spec in side} for side in sides
        ]

    def _bind(self, shape: tuple[int, ...], dtype: str) -> Memory:
        session, size = self._loaded.session, math.prod(shape) * np.dtype(dtype).itemsize
        if session.shares_memory and size > _LARGEST_COPY:
            self.arguments.append(None)
            return _InPlace(self.arguments, len(self.arguments) - 1)
        memory, handle = session.allocate(shape, dtype)
        self.arguments.append(handle)
        self.bytes += size
        return memory

    def feed(self, inputs: Any) -> bool:
        """Takes the inputs if they are exactly the arrays that this call was made for. This is the hot path."""
        try:
            for name, shape, dtype, memory in self._feeds:
                array = inputs[name]
                if array.shape != shape or array.dtype != dtype:
                    return False
                memory[...] = array
            return len(inputs) == len(self._feeds)
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            return False

    def run(self) -> dict[str, np.ndarray]:
        for memory, shape, dtype in self._fresh:
            memory[...] = np.empty(shape, dtype)
        status = self._function(*self.arguments)
        for memory in self._borrowed:
            memory.array = None
        if status:
            raise self._refusal(status)
        outputs = {}
        for name, result in self._results:
            outputs[name] = result.copy()
        return outputs

    def time(self, number: int, repeat: int) -> list[float]:
        """Seconds per call on the inputs that were fed, by the device's clock."""
        for memory, shape, dtype in self._fresh:
            memory[...] = np.empty(shape, dtype)
        return self._loaded.module.time("run", self.arguments, number, repeat)

    def _refusal(self, status: int) -> Error:
        if status < FIRST_CHECK:
            return Error(STATUS_TEXTS[status])
        check, (found, limit) = self._loaded.manifest["checks"][status - FIRST_CHECK], self._dims.copy()[-2:]
        return mismatch(check["name"], check["expected"].format(limit=limit), found)


class Calls:
    """The calls for the shapes that were seen lately."""

    _MOST, _MOST_BYTES = 32, 1 << 20

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._calls: dict[Any, Call] = {}

    def get(self, arrays: Mapping[str, np.ndarray], held: Mapping[str, tuple[int, ...]] | None = None) -> Call:
        """`held` gives the shapes of inputs that are already on the device."""
        shapes = {name: array.shape for name, array in arrays.items()}
        key = tuple(shapes.items()), tuple((held or {}).items())
        if key not in self._calls:
            sizes = checks.all_sizes(self._loaded.manifest, {**(held or {}), **shapes})
            if len(self._calls) >= self._MOST or sum(call.bytes for call in self._calls.values()) > self._MOST_BYTES:
                self._calls.clear()
            self._calls[key] = Call(self._loaded, shapes, sizes)
        return self._calls[key]
