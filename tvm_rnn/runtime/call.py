"""One library, bound to buffers for one set of input shapes."""

import math
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tvm_rnn.errors import Error, mismatch
from tvm_rnn.runtime.inputs import all_sizes
from tvm_rnn.runtime.library import FIRST_CHECK, STATUS_TEXTS, UNSUITED
from tvm_rnn.runtime.session import Module, Session
from tvm_rnn.runtime.state import Block

# Copying a small array to a buffer that is already bound costs less than passing it. Larger ones are used in place.
_LARGEST_COPY = 2048


class Loaded(NamedTuple):
    session: Session
    module: Module
    manifest: dict[str, Any]
    call_type: type["Call"]  # the one that suits the library's format
    weights: tuple[Any, Any] = None, None  # the memory and the handle of a set that replaces the library's own


def out_of_memory(error: MemoryError) -> Error:
    details = f" ({error})" if str(error) else ""
    return Error(f"there is not enough memory for this call{details}: pass a shorter sequence or a smaller batch")


class Call:
    """`feed`, then `run`. A single step takes about as long as these two methods, so they do little."""

    NO_STATE: Any = None
    restored: Callable[..., Any] = Block.of  # makes a state for `resume`, from a session and arrays

    def __init__(self, loaded: Loaded, shapes: Mapping[str, tuple[int, ...]], sizes: Mapping[str, int]) -> None:
        self._loaded, session, manifest = loaded, loaded.session, loaded.manifest
        self.sizes, counts = sizes, [0] * len(manifest["outputs"])
        self._dims, dims_handle = session.allocate((len(sizes) + 4 + len(counts),), "int64")  # as ffi.c lays them out
        self._dims[...] = np.array([*sizes.values(), 0, 0, 0, 0, *counts], np.int64)
        self.bytes, (self.input_shapes, self.output_shapes, state_shapes) = self._plan(dims_handle)
        self._dims[...] = np.array([*sizes.values(), 0, 0, 0, self.bytes, *counts], np.int64)
        self.state_ports = {spec["name"]: (state_shapes[spec["name"]], spec["dtype"]) for spec in manifest["states"]}
        for name, found in shapes.items():
            if found != self.input_shapes[name]:
                raise mismatch(f"the shape of input {name!r}", list(self.input_shapes[name]), list(found))

        self._function = loaded.module.function("run")
        self._workspace, workspace_handle = session.allocate((self.bytes,), "uint8")
        self.arguments: list[Any] = [self.NO_STATE, dims_handle, workspace_handle]
        self.positions = {spec["name"]: position for position, spec in enumerate(manifest["inputs"], 3)}
        bound = [self._bind(spec, shapes.get(spec["name"])) for spec in manifest["inputs"]]
        self.arguments += [loaded.weights[1]] * ("parameters" in manifest)
        self._inputs = [tensor for tensor in bound if tensor[0] in shapes]
        self._outputs = [self._bind(spec, self.output_shapes[spec["name"]]) for spec in manifest["outputs"]]
        self._new = [(position, shape, dtype) for _, shape, dtype, memory, position in self._outputs if memory is None]
        self._in_place = [position for *_, memory, position in self._inputs + self._outputs if memory is None]
        self.results = {name: memory for name, _, _, memory, _ in self._outputs}

    def _plan(self, dims: Any) -> tuple[int, list[dict[str, Any]]]:
        """Asks the library for its workspace's bytes, and the shapes of its inputs, outputs and states."""
        session, module, manifest, *_ = self._loaded
        sides = manifest["inputs"], manifest["outputs"], manifest["states"]
        answer, handle = session.allocate((1 + sum(len(spec["shape"]) for side in sides for spec in side),), "int64")
        if status := module.function("plan")(dims, handle):
            raise self._refusal(status)
        values = iter(answer.copy().tolist())
        return next(values), [{s["name"]: tuple(islice(values, len(s["shape"]))) for s in side} for side in sides]

    def _bind(self, spec: Mapping[str, Any], shape: Any) -> tuple[str, tuple[int, ...], np.dtype, Any, int]:
        """Appends a tensor's argument. It has no memory if it is absent, or to be used in place."""
        session, dtype, memory, handle = self._loaded.session, np.dtype(spec["dtype"]), None, None
        size = math.prod(shape or ()) * dtype.itemsize
        if shape is not None and (size <= _LARGEST_COPY or not session.shares_memory):
            memory, handle = session.allocate(shape, spec["dtype"])
            self.bytes += size
        self.arguments.append(handle)
        return spec["name"], shape, dtype, memory, len(self.arguments) - 1

    def start(self) -> Any:
        """Makes the next run the first of a stream, and gives that stream's state."""
        session, module, dims = self._loaded.session, self._loaded.module, self.arguments[1]
        state = Block(session, self.state_ports, module.function("state_size")(dims))
        if status := module.function("reset")(dims, state.handle):
            raise self._refusal(status)
        self.resume(state)
        return state

    def resume(self, state: Any) -> None:
        """Makes each run continue from a state, which then lives as long as this call."""
        self.arguments[0], self._state = state.handle, state

    def feed(self, inputs: Any) -> bool:
        """Takes the inputs if they are exactly the arrays that this call was made for."""
        try:
            for name, shape, dtype, memory, position in self._inputs:
                array = inputs[name]
                if array.shape != shape or (array.dtype is not dtype and array.dtype != dtype):
                    return False
                if memory is not None:
                    memory[...] = array
                else:
                    self.arguments[position] = array if array.flags.carray else _passable(array)
            return len(inputs) == len(self._inputs)
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            return False

    def run(self) -> dict[str, np.ndarray]:
        arguments = self.arguments
        for position, shape, dtype in self._new:
            arguments[position] = np.empty(shape, dtype)
        status = self._function(*arguments)
        outputs = {}
        for name, _, _, memory, position in self._outputs:
            outputs[name] = arguments[position] if memory is None else memory.copy()
        for position in self._in_place:
            arguments[position] = None
        if status:
            raise self._refusal(status)
        return outputs

    def flush(self) -> dict[str, np.ndarray]:
        """Ends the stream, on the inputs that were just fed. An output with no time axis may be absent."""
        lags, buffers = self._loaded.manifest["stream"]["outputs"], {}
        for name, shape, dtype, _, _ in self._outputs:
            capacity = [lags[name]["tail"] if axis == lags[name]["axis"] else size for axis, size in enumerate(shape)]
            buffers[name] = self._loaded.session.allocate(tuple(capacity), str(dtype))
        arguments = [*self.arguments[: -len(buffers)], *(handle for _, handle in buffers.values())]
        if status := self._loaded.module.function("flush")(*arguments):
            raise self._refusal(status, with_sizes=False)  # they are those of a chunk, not of the sequence
        return self._counted({name: memory.copy() for name, (memory, _) in buffers.items()})

    def _counted(self, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Each buffer has some capacity, and starts with a dense tensor of as many frames as the library counted."""
        manifest, found = self._loaded.manifest, {}
        lags, counts = manifest["stream"].get("outputs"), self._dims.copy()[-len(outputs) :].tolist()
        for (name, y), count, spec in zip(outputs.items(), counts, manifest["outputs"], strict=True):
            if (axis := lags[name]["axis"] if lags else spec.get("counted")) is not None or count:
                shape = [count if own == axis else size for own, size in enumerate(y.shape)]
                found[name] = y.reshape(-1)[: math.prod(shape)].reshape(shape)
        return found

    def time(self, number: int, repeat: int) -> list[float]:
        """Seconds per call on the inputs that were just fed, by the device's clock."""
        return self._timed("run", [], number, repeat)

    def instructions(self) -> int:
        """That such a call executes, on a device that counts them."""
        return int(self._loaded.module.instructions("run", self.arguments))  # type: ignore[attr-defined]

    def shares(self, number: int) -> dict[str, float]:
        """Each layer's part of the time of `number` such calls."""
        names = self._loaded.manifest["stages"]
        memory, handle = self._loaded.session.allocate((len(names),), "int64")
        memory[...] = np.zeros(len(names), np.int64)
        if number > 1:
            self._timed("profile", [handle], number, 1)
        else:  # which needs no clock of the host's
            self._loaded.module.function("profile")(handle, *self._filled())
        ticks = memory.copy()
        return dict(zip(names, (ticks / max(ticks.sum(), 1)).tolist(), strict=True))

    def _timed(self, function: str, first: list[Any], number: int, repeat: int) -> list[float]:
        return self._loaded.module.time(function, [*first, *self._filled()], number, repeat)

    def _filled(self) -> list[Any]:
        for position, shape, dtype in self._new:
            self.arguments[position] = np.empty(shape, dtype)
        return self.arguments

    def _refusal(self, status: int, with_sizes: bool = True) -> Error:
        manifest, (*sizes, _, found, limit) = self._loaded.manifest, self._dims.copy().tolist()[: len(self.sizes) + 3]
        texts = STATUS_TEXTS | {each["code"]: f"{UNSUITED}: {each['message']}" for each in manifest["requirements"]}
        if status in texts:
            listed = ", ".join(f"{dim} = {size}" for dim, size in zip(manifest["dims"], sizes, strict=True))
            return Error(f"{texts[status]}, with {listed}" if listed and with_sizes else texts[status])
        check = manifest["checks"][status - FIRST_CHECK]
        return mismatch(check["name"], check["expected"].replace("{limit}", str(limit)), found)


class CountedCall(Call):
    """For a library whose outputs may not fill their buffers."""

    def run(self) -> dict[str, np.ndarray]:
        return self._counted(super().run())


class _Writable:
    """Lets a read-only array through DLPack, which refuses one. The kernels never write to an input."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _passable(array: np.ndarray) -> np.ndarray:
    return np.asarray(_Writable(np.require(array, requirements=["C", "A"])))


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
            sizes = all_sizes(self._loaded.manifest, {**(held or {}), **shapes})
            if len(self._calls) >= self._MOST or sum(call.bytes for call in self._calls.values()) > self._MOST_BYTES:
                self._calls.clear()
            self._calls[key] = self._loaded.call_type(self._loaded, shapes, sizes)
        return self._calls[key]
