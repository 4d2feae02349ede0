"""Checks candidates on a board, and prices them beside the default."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from tvm_rnn import estimator
from tvm_rnn.devices import RemoteSession
from tvm_rnn.errors import Error
from tvm_rnn.runtime.call import Call, Loaded
from tvm_rnn.runtime.net import open_library
from tvm_rnn.runtime.samples import is_stream
from tvm_rnn.runtime.stream import Stream, first_call, usual_call
from tvm_rnn.schedules.weights.formats import INT8
from tvm_rnn.target.description import Target

TRIAL_ROUNDS, FINAL_ROUNDS = 3, 15
_SAMPLE_SECONDS = 0.002  # short enough that some samples escape every interruption
_LEAST_PATIENCE = 5.0  # seconds before a candidate counts as hung
_PATIENCE = 60.0  # and before a board does
# Memory is what limits a microcontroller, so 1% of a model's flash or RAM is worth this many of its instructions.
WORTH_OF_MEMORY = 2

Result = TypeVar("Result")


class Subject(Protocol):
    """A kernel, or the whole model."""

    inputs: dict[str, np.ndarray]
    precision: str


class BoardLostError(Error):
    """The board cannot be reached any more."""


class _Default(NamedTuple):
    call: Call
    outputs: dict[str, np.ndarray]
    cost: float


class Board:
    """One worker's hold on a board. After any failure, the next use starts a fresh session."""

    def __init__(self, opener: Callable[[], RemoteSession]) -> None:
        self._opener = opener
        self.core: str | None = None  # the one whose cycles are estimated, in place of any time
        self.is_timed = False
        self._is_stopped = False
        self._session: RemoteSession | None = None
        self._defaults: dict[tuple[Subject, Path], _Default] = {}

    def session(self) -> RemoteSession:
        if self._is_stopped:
            raise BoardLostError("tuning has stopped")
        try:
            if self._session is None:
                self._session = self._opener()
                self._session.timeout = _PATIENCE * (10 if self._session.emulated else 1)
            if self._session.emulated and self.is_timed:
                self.close()
                raise Error("a board is emulated, so its times say nothing about real hardware")
        except Error as error:
            raise BoardLostError(str(error)) from error
        return self._session

    @property
    def is_connected(self) -> bool:
        return self._session is not None

    def close(self) -> None:
        self._defaults.clear()
        if self._session:
            self._session.end()
        self._session = None

    def stop(self) -> None:
        """For good. Another thread may call it, to cut short the request that is under way."""
        self._is_stopped = True
        if session := self._session:
            session.end()

    def default_cost(self, task: Subject, default: Path) -> float:
        try:
            return self._default(task, default).cost
        except Error:
            self.close()
            raise

    def compare(
        self, task: Subject, default: Path, candidate: Path, rounds: int, checked: bool = True
    ) -> tuple[float | None, float]:
        """The costs of both. A candidate that crashes, hangs or is wrong has none."""
        self.default_cost(task, default)
        known, session = self._defaults[task, default], self.session()
        patience = session.timeout
        try:
            loaded = open_library(candidate, self.session)
            session.timeout = _LEAST_PATIENCE + (30 + known.cost / 1e6 if self.core else 50 * known.cost)
            call = usual_call(loaded, task.inputs)
            if checked and not agree(call.run(), known.outputs, task.precision):
                return None, known.cost
            call.feed(task.inputs)
            if self.core:
                return estimator.of_library(candidate, task.inputs, self.core).cycles, known.cost
            # Taking turns cancels the drift of a busy or throttling board.
            pairs = [(_seconds(call, known.cost), _seconds(known.call, known.cost)) for _ in range(rounds)]
        except Error:
            self.close()
            self.default_cost(task, default)  # raises if the board is to blame, and not the candidate
            return None, known.cost
        finally:
            session.timeout = patience
        default_seconds = statistics.median(b for _, b in pairs)
        return statistics.median(a / b for a, b in pairs) * default_seconds, default_seconds

    def _default(self, task: Subject, path: Path) -> _Default:
        if (task, path) not in self._defaults:
            call = self._bind(task, path)
            outputs = call.run()
            call.feed(task.inputs)
            if self.core:
                cost = estimator.of_library(path, task.inputs, self.core).cycles
            else:
                cost = _seconds(call, call.time(1, 1)[0])
            self._defaults[task, path] = _Default(call, outputs, cost)
        return self._defaults[task, path]

    def _bind(self, task: Subject, path: Path) -> Call:
        return usual_call(open_library(path, self.session), task.inputs)

    def by_layer(self, task: Subject, path: Path) -> dict[str, float]:
        if self.core:
            self._bind(task, path)  # so that a call is refused in the usual words
            return estimator.by_layer(path, task.inputs, self.core)
        call = self._bind(task, path)
        seconds = min(_seconds(call, call.time(1, 1)[0]) for _ in range(3))
        shares = call.shares(max(round(50 * _SAMPLE_SECONDS / seconds), 1))
        return {name: share * seconds for name, share in shares.items()}

    def memory(self, task: Subject, path: Path) -> Sequence[int]:
        """The bytes of flash and of RAM, on a device where they are scarce."""
        return ()

    def outputs(self, path: Path, calls: Sequence[dict[str, np.ndarray]]) -> list[dict[str, Any]]:
        return outputs_of(open_library(path, self.session), calls)


def outputs_of(loaded: Loaded, calls: Sequence[dict[str, np.ndarray]]) -> list[dict[str, Any]]:
    """Several calls are a stream."""
    if not is_stream(loaded.manifest, calls):
        return [first_call(loaded, inputs).run() for inputs in calls]
    return list(map(Stream(loaded, loaded).run, calls))


def charge(before: Sequence[int], after: Sequence[int], whole: Sequence[int]) -> float:
    """The share of a model's cost that a change must save, to be worth the memory that it adds to the `whole`."""
    added = (max(new - old, 0) / total for old, new, total in zip(before, after, whole, strict=True))
    return WORTH_OF_MEMORY * sum(added)


def compare_whole(whole: Subject, default: Path, candidate: Path, board: Board) -> tuple[float | None, float]:
    """Two builds of a model. A candidate that is not worth its memory counts as no cheaper."""
    after, before = board.compare(whole, default, candidate, FINAL_ROUNDS)
    if after is not None and after < before:
        memory = board.memory(whole, default)
        if after / before + charge(memory, board.memory(whole, candidate), memory) >= 1:
            after = before
    return after, before


class Farm:
    """A device's boards. A time under QEMU is worth nothing, so there cycles are estimated or instructions counted."""

    def __init__(self, boards: Sequence[Board], target: Target, log: Path) -> None:
        self.boards, self._log = boards, log
        is_emulated = self.boards[0].session().emulated
        if target.is_bare:
            self.origin = "counted"
            return
        if is_emulated and target.architecture != "aarch64":
            raise Error(
                f"the device is emulated, and cycles can be estimated only for aarch64, not {target.architecture}"
            )
        self.origin = "estimated" if is_emulated else "measured"
        for board in self.boards:
            board.core, board.is_timed = target.core if is_emulated else None, not is_emulated

    def on_any(self, job: Callable[[Board], Result]) -> Result:
        """Does a job on the first board that lasts through it."""
        for board in [*sorted(self.boards, key=lambda board: not board.is_connected), self.boards[0]]:
            try:
                return job(board)
            except BoardLostError as error:
                failure = Error(f"{error}. The records so far are in {self._log}")
            except Error as error:
                board.close()
                failure = error
        raise failure


def _seconds(call: Call, roughly: float) -> float:
    number = max(1, min(round(_SAMPLE_SECONDS / max(roughly, 1e-9)), 10_000))
    return max(min(call.time(number, 3 if roughly < 10 * _SAMPLE_SECONDS else 1)), 1e-9)


def agree(found: dict[str, np.ndarray], expected: dict[str, np.ndarray], precision: str) -> bool:
    # With int8, one value that rounds the other way moves a result by a whole step.
    tolerance = 2e-2 if precision == INT8.precision else 1e-4
    return all(
        np.allclose(found[name], value, rtol=tolerance, atol=tolerance, equal_nan=True)
        for name, value in expected.items()
    )
