"""What the runtime needs from a device, whether it is this process or a board behind RPC."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tvm_rnn.runtime.cpu import Cpu


class Memory(Protocol):
    """A tensor on the device, with the two operations that it shares with a NumPy array."""

    def __setitem__(self, everything: Any, source: Any) -> None:
        """`memory[...] = source` copies from an array of the same shape and dtype, or from the same device."""

    def copy(self) -> np.ndarray: ...


class Module(Protocol):
    """A library loaded on the device."""

    def function(self, name: str) -> Callable[..., Any]:
        """One of its TVM FFI functions, taking numbers, None and the handles that `Session.allocate` gives."""

    def time(self, name: str, arguments: Sequence[Any], number: int, repeat: int) -> list[float]:
        """Seconds per call by the device's clock: `repeat` means, each over `number` calls."""


class Session(Protocol):
    name: str  # the device, as the user wrote it
    cpu: Cpu
    shares_memory: bool  # whether functions can take NumPy arrays in place of handles

    def load(self, path: Path, digest: str, threads: int) -> Module:
        """Loads a library whose contents hash to `digest`, with a pool of `threads` threads if that is above 1."""

    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Memory, Any]:
        """An uninitialised tensor aligned to 64 bytes, which may be empty or of rank 0, and its handle."""

    def close(self) -> None: ...
