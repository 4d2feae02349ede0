"""A search for schedules: shares a wall-clock budget among a model's kernels and a device's boards."""

import itertools
import math
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tvm_rnn.compiler import records
from tvm_rnn.errors import Error
from tvm_rnn.tuning.measure import FINAL_ROUNDS, TRIAL_ROUNDS, Board, BoardLostError, Farm, charge, compare_whole
from tvm_rnn.tuning.search import Candidate, Search
from tvm_rnn.tuning.tasks import Task, tasks_of
from tvm_rnn.tuning.whole import Whole

_FINALISTS = 3  # the best trial of many was also a lucky one, so its rivals are timed again too
_LEAST_SHARE = 0.01  # of the model's time, for a fused kernel to be searched
Check = Callable[[Path], bool]  # of the whole model's library

_BAR = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"


@dataclass(eq=False)
class _Kernel:
    task: Task
    share: float  # of the model's time
    default: Candidate
    library: Path  # with the default schedule
    cost: float
    search: Search = field(default_factory=Search)
    trials: list[records.Record] = field(default_factory=list)
    libraries: dict[str, Path] = field(default_factory=dict)  # of the best trials
    charges: dict[str, float] = field(default_factory=dict)  # for the memory that each candidate adds
    spent: float = 0
    exhausted: bool = False

    def share_of(self, times: Mapping[str, float]) -> float:
        return sum(times[name] for name in self.task.names) / sum(times.values())

    def score(self, trial: records.Record) -> float:
        return trial.ratio + self.charges.get(_key(trial.choices), 0)

    def finalists(self) -> list[Candidate]:
        faster = sorted((trial for trial in self.trials if self.score(trial) < 1), key=self.score)
        return list({_key(trial.choices): trial.choices for trial in faster}.values())[:_FINALISTS]


class Run:
    def __init__(self, whole: Whole, farm: Farm, folder: Path, scratch: Path, deadline: float, trials: float) -> None:
        self._most_trials = trials
        self._whole, self._farm, self._folder, self._deadline = whole, farm, folder, deadline
        self._paths = (scratch / f"{number}{whole.options.suffix}" for number in itertools.count())
        self._earlier = [record for record in records.read(folder) if record.origin == farm.origin]
        self._kernels: list[_Kernel] = []
        self._lock = threading.Lock()  # over everything but measuring
        self._trials, self._stopped = 0, False
        self._times: Mapping[str, float] = {}  # of the model's nodes, with the default schedules

    def run(self, accepts: Check) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Each layer's result, and the whole model's."""
        budget, interval = max(self._deadline - time.monotonic(), 1e-3), 0.5 if sys.stderr.isatty() else 5
        with tqdm(total=budget, bar_format=_BAR, mininterval=interval, miniters=0) as bar:
            for task, share in self._shares().items():  # the lightest are left out if they would eat half of the budget
                is_first = task.is_layer and not any(kernel.task.is_layer for kernel in self._kernels)
                has_time = time.monotonic() < self._deadline - budget / 2
                if is_first or (has_time and (task.is_layer or share >= _LEAST_SHARE)):
                    self._kernels += filter(None, [self._farm.on_any(partial(self._begin, task, share))])
            self._search(bar)
            winners = {kernel: self._farm.on_any(partial(self._conclude, kernel)) for kernel in self._kernels}
            before, after = self._confirm(winners, accepts)
            bar.update(bar.total - bar.n)
        results = {kernel: self._finish(kernel, winner) for kernel, winner in winners.items()}
        fused = [result for kernel, result in results.items() if not kernel.task.is_layer]
        layers = [result for kernel, result in results.items() if kernel.task.is_layer]
        return layers, {"before": before, "after": after, "fused": fused}

    def _shares(self) -> dict[Task, float]:
        """Each kernel's share of the whole model's time, the heaviest first."""
        started, whole = time.monotonic(), self._whole
        tasks, self.untuned = tasks_of(whole.program, whole.options, whole.dims), whole.compile()
        try:
            self._times = self._farm.on_any(lambda board: board.by_layer(whole, self.untuned))
        except Error as error:
            if whole.calls or not any(board.is_connected or board.session() for board in self._farm.boards):
                raise
            raise Error(f"the model cannot run on made-up inputs ({error}): pass `inputs` to tune it on") from None
        self.tuned = self.untuned  # the whole model, with the schedules that have been confirmed
        self._seconds_to_confirm = 2 * (time.monotonic() - started)
        owners = Counter(name for task in tasks for name in task.names)
        weights = {task: sum(self._times[name] / owners[name] for name in task.names) for task in tasks}
        total = sum(self._times.values()) or 1
        return {task: max(weights[task] / total, 1e-6) for task in sorted(tasks, key=weights.__getitem__, reverse=True)}

    def _begin(self, task: Task, share: float, board: Board) -> _Kernel | None:
        task.prepare()
        prepared, default, space = task.schedule({})
        if not space and not task.is_layer:
            return None
        library = task.compile(prepared, next(self._paths))
        kernel = _Kernel(task, share, default, library, board.default_cost(task, library))
        kernel.search.widen(space)
        for record in self._earlier:
            if record.fits(task.workload) and _comparable(record, kernel.cost):
                kernel.search.tell(record.choices, record.ratio)
                kernel.trials.append(record)
        self._log(kernel, default, kernel.cost, kernel.cost)
        return kernel

    def _log(self, kernel: _Kernel, choices: Candidate, cost: float | None, default: float) -> None:
        record = records.Record(kernel.task.workload, choices, self._farm.origin, cost, default, final=False)
        kernel.search.tell(choices, kernel.score(record))
        if record.ratio < 1 <= kernel.score(record):  # or a build would take it, after a run that was cut short
            record = record._replace(cost=None)
        kernel.trials.append(record)
        records.append(self._folder, record)

    def _compare(
        self, kernel: _Kernel, choices: Candidate, library: Path, board: Board, rounds: int
    ) -> tuple[float | None, float]:
        cost, default = board.compare(kernel.task, kernel.library, library, rounds)
        if cost is not None and (whole := board.memory(self._whole, self.untuned)):
            before, after = (board.memory(kernel.task, path) for path in (kernel.library, library))
            kernel.charges[_key(choices)] = charge(before, after, whole) / kernel.share
        return cost, default

    def _search(self, bar: tqdm) -> None:
        """No worker outlives this: one that is inside TVM when Python exits aborts the process."""
        with ThreadPoolExecutor(len(self._farm.boards)) as pool:
            try:
                workers = [pool.submit(self._work, board) for board in self._farm.boards]
                while wait(workers, 0.25).not_done:
                    saved = sum(k.share * (1 - min(trial.ratio for trial in k.trials)) for k in self._kernels)
                    bar.set_description_str(f"{self._trials} trials, at best {1 / (1 - saved):.2f}x", refresh=False)
                    bar.update(bar.total - max(self._deadline - time.monotonic(), 0) - bar.n)
            except BaseException:
                self._stopped = True
                for board in self._farm.boards:
                    board.stop()
                raise
        for worker in workers:
            worker.result()

    def _work(self, board: Board) -> None:
        try:
            while self._try_one(board):
                pass
        except BoardLostError:
            pass  # the other boards carry on
        except BaseException:
            self._stopped = True
            raise

    def _try_one(self, board: Board) -> bool:
        board.session()
        with self._lock:
            started = time.monotonic()
            reserve = sum(0.3 * len(kernel.finalists()) for kernel in self._kernels) + self._seconds_to_confirm + 0.5
            open_kernels = [kernel for kernel in self._kernels if not kernel.exhausted]
            is_late = started + reserve > self._deadline and self._trials
            if self._stopped or not open_kernels or is_late or self._trials >= self._most_trials:
                return False
            kernel = min(open_kernels, key=lambda k: (k.spent + 0.1) / k.share)
            if (proposed := kernel.search.propose()) is None:
                kernel.exhausted = True
                return True
            prepared, choices, space = kernel.task.schedule(proposed)
            kernel.search.widen(space)
            is_new = kernel.search.claim(choices)
            kernel.search.claim(proposed)
            if not is_new:
                kernel.spent += time.monotonic() - started
                return True
            library, self._trials = kernel.task.compile(prepared, next(self._paths)), self._trials + 1
        try:
            cost, default = self._compare(kernel, choices, library, board, TRIAL_ROUNDS)
        except BoardLostError:
            raise
        except Error:
            return True  # even the default failed, so the board went away and the candidate is not to blame
        with self._lock:
            if self._stopped:  # the trial was cut short, so it says nothing about the candidate
                return False
            self._log(kernel, choices, cost, default)
            kernel.spent += time.monotonic() - started
            if choices in kernel.finalists():
                kernel.libraries[str(choices)] = library
            else:
                library.unlink(missing_ok=True)
        return True

    def _unchanged(self, kernel: _Kernel) -> records.Record:
        return records.Record(kernel.task.workload, kernel.default, self._farm.origin, kernel.cost, kernel.cost, True)

    def _conclude(self, kernel: _Kernel, board: Board) -> records.Record:
        task, winner = kernel.task, self._unchanged(kernel)
        for place, choices in enumerate(kernel.finalists()):
            is_late = time.monotonic() + self._seconds_to_confirm > self._deadline
            if place and (board.core or is_late):  # an estimate has no noise, so its first finalist is the best
                break
            library = kernel.libraries.get(str(choices)) or task.compile(task.schedule(choices)[0], next(self._paths))
            cost, default = self._compare(kernel, choices, library, board, FINAL_ROUNDS)
            winner = min(winner, winner._replace(choices=choices, cost=cost, default_cost=default), key=kernel.score)
        return winner

    def _confirm(self, winners: dict[_Kernel, records.Record], accepts: Check) -> tuple[float, float]:
        """Kernels compete for the caches. Drops the winners that lose in the whole model, and gives its costs."""
        whole, before = self._whole, sum(self._times.values())
        for is_last in False, True:
            if all(winner.ratio == 1 for winner in winners.values()):
                break
            library = whole.compile(list(winners.values()))
            after, before = self._farm.on_any(partial(compare_whole, whole, self.untuned, library))
            if after is not None and after < before and accepts(library):
                self.tuned = library
                return before, after
            times: Mapping[str, float] = {}
            if not is_last and after is not None:
                times = self._farm.on_any(methodcaller("by_layer", whole, library))
            for kernel in winners:
                if not times or kernel.share_of(times) * (after or 0) >= kernel.share_of(self._times) * before:
                    winners[kernel] = self._unchanged(kernel)
        return before, before

    def _finish(self, kernel: _Kernel, winner: records.Record) -> dict[str, Any]:
        records.append(self._folder, winner)
        return {
            "name": kernel.task.name,
            "origin": winner.origin,
            "precision": kernel.task.precision,
            "share": kernel.share,
            "before": winner.default_cost,
            "after": winner.cost,
            "choices": winner.choices,
            "trials": [None if trial.cost is None else trial.ratio for trial in kernel.trials],
        }


def _key(choices: Candidate) -> str:
    return str(sorted(choices.items()))


def _comparable(record: records.Record, default_cost: float) -> bool:
    """Estimates and counts repeat, so a record with another default cost came from another estimator or other code."""
    return record.origin == "measured" or math.isclose(record.default_cost, default_cost, rel_tol=0.02)
