"""Prices candidates on an emulated Cortex-M, by the instructions that they execute and the memory that they take."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvm_rnn import devices
from tvm_rnn.devices.emulator import is_microcontroller
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.runtime.call import Loaded
from tvm_rnn.runtime.net import open_library
from tvm_rnn.runtime.stream import usual_call
from tvm_rnn.target import targets
from tvm_rnn.target.description import Target
from tvm_rnn.tuning.measure import Board, BoardLostError, Subject, agree, outputs_of


def device_for(target: Target, device: str) -> str:
    """Only an emulator runs a microcontroller's archive, so that stands in for this machine."""
    address, own = devices.parse_device(device), f"emulator:{target.core}"
    if target.is_bare and address.kind == "local":
        logging.getLogger(__name__).info(f"this machine cannot run code for {target.core}, so it runs on {own}")
        return own
    if not (address.kind == "emulator" and is_microcontroller(address.name)):
        if target.is_bare:
            raise mismatch(f"the device to tune for {target.core} on", own, device)
    elif not target.is_bare or not target.features <= targets.resolve(address.name).features:
        raise mismatch(f"the target to tune for on {device}", address.name, target.core)
    return device


class _Count(NamedTuple):
    outputs: dict[str, np.ndarray]
    instructions: int
    memory: tuple[int, int]


class CountingBoard(Board):
    """Each archive boots a board of its own, so no session lasts. Counts repeat exactly, so each is taken once."""

    def __init__(self, device: str, cluster: str | None) -> None:
        super().__init__(lambda: devices.connect(device, cluster))  # type: ignore[arg-type, return-value]
        self._counts: dict[tuple[Subject, Path], _Count] = {}

    def session(self) -> Any:
        if self._is_stopped:
            raise BoardLostError("tuning has stopped")
        return self._opener()

    def default_cost(self, task: Subject, default: Path) -> float:
        return self._count(task, default).instructions

    def compare(
        self, task: Subject, default: Path, candidate: Path, rounds: int, checked: bool = True
    ) -> tuple[float | None, float]:
        known = self._count(task, default)
        try:
            found = self._count(task, candidate)
        except BoardLostError:
            raise
        except Error:
            return None, known.instructions
        is_right = not checked or agree(found.outputs, known.outputs, task.precision)
        return found.instructions if is_right else None, known.instructions

    def by_layer(self, task: Subject, path: Path) -> dict[str, float]:
        total = self._count(task, path).instructions
        with self._booted(path) as loaded:
            return {name: share * total for name, share in usual_call(loaded, task.inputs).shares(1).items()}

    def memory(self, task: Subject, path: Path) -> Sequence[int]:
        return self._count(task, path).memory

    def outputs(self, path: Path, calls: Sequence[dict[str, np.ndarray]]) -> list[dict[str, Any]]:
        with self._booted(path) as loaded:
            return outputs_of(loaded, calls)

    def _count(self, task: Subject, path: Path) -> _Count:
        if (task, path) not in self._counts:
            with self._booted(path) as loaded:
                call, sizes = usual_call(loaded, task.inputs), loaded.manifest["memory"]
                outputs = call.run()
                call.feed(task.inputs)
                # The manifest has the workspace of the smallest call, and a schedule may need more only in longer ones.
                ram = (
                    call.arguments[2].nbytes
                    + sizes["stack"]
                    + sizes.get("state", 0) * ("needs_state" not in loaded.manifest)
                )
                self._counts[task, path] = _Count(outputs, call.instructions(), (sizes["flash"], ram))
        return self._counts[task, path]

    @contextmanager
    def _booted(self, path: Path) -> Iterator[Loaded]:
        loaded = open_library(path, self.session)
        with closing(loaded.session):
            yield loaded
