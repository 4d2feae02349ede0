"""A tuning run: shares a wall-clock budget among a model's kernels and a device's boards."""

import itertools
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tvm_rnn import arguments, devices, files
from tvm_rnn.compiler import records
from tvm_rnn.compiler.options import Options, checked_options, choose_target
from tvm_rnn.compiler.pipeline import explained
from tvm_rnn.errors import Error
from tvm_rnn.model.source import Model
from tvm_rnn.tuning.measure import Board, BoardLostError
from tvm_rnn.tuning.search import Search
from tvm_rnn.tuning.tasks import Candidate, Task, tasks_of

_FINALISTS = 3  # the best trial of many was also a lucky one, so its rivals are timed again too
_TRIAL_ROUNDS, _FINAL_ROUNDS = 3, 15
_BAR = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"


def tune(
    model: Model,
    device: str = "local",
    seconds: float = 120,
    *,
    target: Any = None,
    precision: str | None = None,
    threads: int = 1,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, Any] | None = None,
    stream: Mapping[str, int] | None = None,
    carry: Mapping[str, str] | None = None,
    keep_fp32: Sequence[str] | None = None,
    log: str | PathLike[str] | None = None,
    cluster: str | None = None,
) -> list[dict[str, Any]]:
    """Searches for faster schedules, and appends the results to the `log` folder, where `build` finds them.

    Returns each kernel's `name`, `origin`, costs `before` and `after`, `choices`, and every `trials` cost relative
    to the default. Costs are in seconds, or in cycles on the emulator, where they are estimated.
    """
    deadline = time.monotonic() + arguments.positive("seconds", seconds)
    device = "local" if device is None else device
    folder = records.DEFAULT_FOLDER if log is None else files.as_path("log", log)
    options = checked_options(
        choose_target(target, device, cluster=cluster),
        precision,
        threads,
        shapes,
        None,
        keep_fp32,
        values,
        stream,
        carry,
    )
    estimated = device.partition(":")[0] == "emulator"
    with explained(model, options):
        tasks = tasks_of(model, options)
    if not tasks:
        raise Error("the model has nothing to tune: no recurrent, dense, convolution or embedding layer")
    with files.scratch_folder() as libraries, devices.boards(device, cluster) as openers:
        boards = [Board(opener, options.target.core if estimated else None) for opener in openers]
        run = _Run(options, folder, libraries, "estimated" if estimated else "measured", deadline)
        return run.run(tasks, boards)


@dataclass
class _Kernel:
    task: Task
    search: Search
    library: Path  # with the default schedule
    cost: float
    trials: list[records.Record] = field(default_factory=list)
    libraries: dict[str, Path] = field(default_factory=dict)  # of the best trials
    spent: float = 0
    exhausted: bool = False

    def finalists(self) -> list[Candidate]:
        faster = sorted((trial for trial in self.trials if trial.ratio < 1), key=lambda trial: trial.ratio)
        return list({str(sorted(trial.choices.items())): trial.choices for trial in faster}.values())[:_FINALISTS]


class _Run:
    def __init__(self, options: Options, folder: Path, libraries: Path, origin: str, deadline: float) -> None:
        self._options, self._folder, self._origin, self._deadline = options, folder, origin, deadline
        self._paths = (libraries / f"{number}.so" for number in itertools.count())
        self._earlier = [record for record in records.read(folder) if record.origin == origin]
        self._kernels: list[_Kernel] = []
        self._lock = threading.Lock()  # over everything but measuring
        self._failures: list[BaseException] = []
        self._trials, self._stopped = 0, False

    def run(self, tasks: list[Task], boards: list[Board]) -> list[dict[str, Any]]:
        if self._origin == "measured" and boards[0].session().emulated:
            warnings.warn("the device is emulated, so its times say nothing about real hardware", stacklevel=3)
        budget, interval = max(self._deadline - time.monotonic(), 1e-3), 0.5 if sys.stderr.isatty() else 5
        with tqdm(total=budget, bar_format=_BAR, mininterval=interval, miniters=0) as bar:
            for task in tasks:  # the lightest are left out if they would eat half of the budget
                if not self._kernels or time.monotonic() < self._deadline - budget / 2:
                    self._kernels.append(self._on_any(boards, partial(self._begin, task)))
            self._search(boards, bar)
            results = [self._on_any(boards, partial(self._conclude, kernel)) for kernel in self._kernels]
            bar.update(bar.total - bar.n)
        return results

    def _search(self, boards: list[Board], bar: tqdm) -> None:
        workers = [threading.Thread(target=self._work, args=(board,), daemon=True) for board in boards]
        try:
            for worker in workers:
                worker.start()
            for worker in workers:
                while worker.is_alive():
                    worker.join(0.25)
                    bar.set_description_str(self._status(), refresh=False)
                    bar.update(bar.total - max(self._deadline - time.monotonic(), 0) - bar.n)
        finally:
            with self._lock:  # lets a compilation finish, as its folder is about to go
                self._stopped = True
        if self._failures:
            raise self._failures[0]

    def _on_any(self, boards: list[Board], job: Callable[[Board], Any]) -> Any:
        """Does a job on the first board that lasts through it."""
        for board in [*sorted(boards, key=lambda board: not board.is_connected), boards[0]]:
            try:
                return job(board)
            except BoardLostError as error:
                failure = Error(f"{error}. The records so far are in {self._folder}")
            except Error as error:
                failure = error
        raise failure

    def _status(self) -> str:
        before = sum(kernel.cost * kernel.task.repeats for kernel in self._kernels)
        after = sum(k.cost * k.task.repeats * min(1, *(trial.ratio for trial in k.trials)) for k in self._kernels)
        return f"{self._trials} trials, best {cost_text(after, self._origin)} (speed-up {before / after:.2f}x)"

    def _begin(self, task: Task, board: Board) -> _Kernel:
        task.prepare()
        library = task.compile({}, next(self._paths))
        search = Search(task.space, self._options.target.llvm)
        kernel = _Kernel(task, search, library, board.default_cost(task, library))
        for record in self._earlier:
            if record.fits(task.workload) and search.covers(record.choices) and _comparable(record, kernel.cost):
                kernel.search.tell(record.choices, record.ratio)
                kernel.trials.append(record)
        self._log(kernel, task.default, kernel.cost, kernel.cost)
        return kernel

    def _log(
        self, kernel: _Kernel, choices: Candidate, cost: float | None, default: float, final: bool = False
    ) -> None:
        record = records.Record(kernel.task.workload, choices, self._origin, cost, default, final)
        records.append(self._folder, record)
        if not final:
            kernel.trials.append(record)
            kernel.search.tell(choices, record.ratio)

    def _work(self, board: Board) -> None:
        try:
            while self._try_one(board):
                pass
        except BoardLostError:
            pass  # the other boards carry on
        except BaseException as error:
            self._failures.append(error)
            self._stopped = True

    def _try_one(self, board: Board) -> bool:
        board.session()
        with self._lock:
            started = time.monotonic()
            reserve = sum(0.4 * len(kernel.finalists()) for kernel in self._kernels) + 1  # for the final comparisons
            open_kernels = [kernel for kernel in self._kernels if not kernel.exhausted]
            if self._stopped or not open_kernels or (started + reserve > self._deadline and self._trials):
                return False
            # Each kernel's share of the budget is its share of the model's time.
            kernel = min(open_kernels, key=lambda k: (k.spent + 1) / (k.cost * k.task.repeats))
            if (choices := kernel.search.propose()) is None:
                kernel.exhausted = True
                return True
            library, self._trials = kernel.task.compile(choices, next(self._paths)), self._trials + 1
        try:
            cost, default = board.compare(kernel.task, kernel.library, library, _TRIAL_ROUNDS)
        except BoardLostError:
            raise
        except Error:
            return True  # even the default failed, so the board went away and the candidate is not to blame
        with self._lock:
            self._log(kernel, choices, cost, default)
            kernel.spent += time.monotonic() - started
            if choices in kernel.finalists():
                kernel.libraries[str(choices)] = library
            else:
                library.unlink(missing_ok=True)
        return True

    def _conclude(self, kernel: _Kernel, board: Board) -> dict[str, Any]:
        task, winner = kernel.task, kernel.task.default
        before = after = board.default_cost(task, kernel.library)
        for place, choices in enumerate(kernel.finalists()):
            if place and time.monotonic() > self._deadline:
                break
            library = kernel.libraries.get(str(choices)) or task.compile(choices, next(self._paths))
            cost, default = board.compare(task, kernel.library, library, _FINAL_ROUNDS)
            if cost is not None and cost / default < after / before:
                winner, after, before = choices, cost, default
        self._log(kernel, winner, after, before, final=True)
        ratios = [None if trial.cost is None else trial.ratio for trial in kernel.trials]
        return {
            "name": task.name,
            "origin": self._origin,
            "before": before,
            "after": after,
            "choices": winner,
            "trials": ratios,
        }


def _comparable(record: records.Record, default_cost: float) -> bool:
    """Estimates repeat. One that priced the default otherwise is of another estimator, or of other code."""
    return record.origin == "measured" or math.isclose(record.default_cost, default_cost, rel_tol=0.02)


def cost_text(cost: float, origin: str) -> str:
    return f"{cost:,.0f} estimated cycles" if origin == "estimated" else f"{cost * 1e6:,.1f} us"
