"""An emulated Cortex-M, as the runtime sees a device."""

import math
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_rnn.devices import firmware
from tvm_rnn.errors import Error
from tvm_rnn.runtime import library
from tvm_rnn.runtime.cpu import Cpu
from tvm_rnn.target import targets


class MicrocontrollerSession:
    """Implements `runtime.session.Session`. Each archive gets a board of its own."""

    shares_memory, emulated = False, True

    def __init__(self, name: str, core: str) -> None:
        target = targets.resolve(core)
        self.name, self.core, self.os = name, target.core, target.os
        self.cpu = Cpu(target.architecture, target.features)
        self._running: weakref.WeakSet[ArchiveModule] = weakref.WeakSet()
        firmware.qemu()

    def load(self, path: Path, digest: str, threads: int) -> "ArchiveModule":
        module = ArchiveModule(firmware.Firmware(self.name, self.core, path, library.read(path).manifest["prefix"]))
        self._running.add(module)
        return module

    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """Full of NaNs, so that reading it too soon shows."""
        tensor = np.full(math.prod(shape) * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)
        return tensor, tensor

    def close(self) -> None:
        for module in list(self._running):
            module.stop()


class ArchiveModule:
    def __init__(self, running: firmware.Firmware) -> None:
        self._firmware, self.stop = running, weakref.finalize(self, running.stop)

    def function(self, name: str) -> Callable[..., int]:
        return lambda *arguments: self._firmware.call(name, arguments)[0]

    def instructions(self, name: str, arguments: Sequence[Any]) -> int:
        return self._firmware.call(name, arguments)[1]

    def time(self, name: str, arguments: Sequence[Any], number: int, repeat: int) -> list[float]:
        raise Error("an emulated Cortex-M counts instructions, and knows nothing of time")
