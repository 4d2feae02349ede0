"""MetaSchedule's evolutionary search, over a kernel's named choices.

A trace here holds one sampling instruction per choice. The schedules turn those choices into loops and packed
weights themselves, so a record outlives the block names that a full trace would mention.
"""

import logging
import random
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

from tvm_rnn.model.source import in_turn
from tvm_rnn.tuning.tasks import Candidate

Space = Mapping[str, Sequence[int | str]]

_BATCH = 4  # candidates per round of evolution
_PRIOR = 0.02  # the log of the slowdown that an untried option is assumed to cause, per place in its list
_FAILED = 3.0  # the slowdown that a failed candidate counts as


def _decisions(trace: s_tir.Trace) -> list[tuple[Any, int]]:
    return [(step, int(trace.get_decision(step))) for step in trace.insts if step.kind.name == "SampleCategorical"]


def _odds(count: int) -> list[float]:
    """Schedules list their options best first."""
    weights = 1 / np.arange(2, count + 2) ** 1.5
    return list(weights / weights.sum())


@derived_object
class _ChangeOneChoice(meta_schedule.mutator.PyMutator):
    def _initialize_with_tune_context(self, context: meta_schedule.TuneContext) -> None:
        pass

    def apply(self, trace: s_tir.Trace, _: object = None) -> s_tir.Trace:
        step, _ = random.choice(_decisions(trace))
        count = len(step.attrs[0])
        return trace.with_decision(step, random.choices(range(count), _odds(count))[0], remove_postproc=True)

    def clone(self) -> Any:
        return _ChangeOneChoice()


@derived_object
class _AdditiveModel(meta_schedule.cost_model.PyCostModel):
    """Each option multiplies the time by its own factor. That needs tens of trials, and trees hundreds."""

    def __init__(self, counts: list[int], trials: dict[tuple[int, ...], float]) -> None:
        self.counts, self.trials = counts, trials

    def _features(self, points: Sequence[Sequence[int]]) -> np.ndarray:
        columns = np.array(points, int).reshape(-1, len(self.counts)).T
        return np.hstack([np.eye(count)[column] for count, column in zip(self.counts, columns, strict=True)])

    def predict(self, context: Any, candidates: list[Any]) -> np.ndarray:
        prior = np.concatenate([_PRIOR * np.sqrt(np.arange(count)) for count in self.counts])
        x, y = self._features(list(self.trials)), np.log(list(self.trials.values()))
        effects = prior + np.linalg.solve(x.T @ x + 0.3 * np.eye(len(prior)), x.T @ (y - x @ prior))
        return np.exp(-self._features([[d for _, d in _decisions(c.sch.trace)] for c in candidates]) @ effects)


class Search:
    @in_turn()
    def __init__(self, space: Space, target: tvm.target.Target) -> None:
        self._space = space
        self._trials: dict[tuple[int, ...], float] = {}  # the time relative to the default, by each option's position
        self._proposed: set[tuple[int, ...]] = set()
        self._queue: list[tuple[int, ...]] = []
        self._size = int(np.prod([len(options) for options in space.values()]))

        x = te.placeholder((1,))
        self._module = tvm.IRModule({"main": te.create_prim_func([x, te.compute((1,), lambda i: x[i])])})
        self._target, self._database = target, meta_schedule.database.MemoryDatabase()
        self._workload = self._database.commit_workload(self._module)
        self._context: Any = None

    def _sample(self, schedule: s_tir.Schedule, point: Sequence[int] | None = None) -> None:
        root = schedule.get_sblock("root")
        for position, (name, options) in enumerate(self._space.items()):
            decision = None if point is None else point[position]
            schedule.annotate(
                root, name, schedule.sample_categorical(list(range(len(options))), _odds(len(options)), decision)
            )

    def _start(self) -> Any:
        generator = meta_schedule.space_generator.ScheduleFn(self._sample, [], [], {_ChangeOneChoice(): 1.0})
        strategy = meta_schedule.search_strategy.EvolutionarySearch(
            population_size=32, init_measured_ratio=0.3, init_min_unmeasured=8, genetic_num_iters=2, eps_greedy=0.25
        )
        quiet = logging.Logger("search", logging.ERROR)
        # A context imports TVM's own intrinsics, which takes 16 seconds and gives us nothing.
        stand_in = types.ModuleType("tvm.s_tir.tensor_intrin")
        sys.modules.setdefault(stand_in.__name__, stand_in)
        try:
            context = meta_schedule.TuneContext(
                self._module,
                target=self._target,
                space_generator=generator,
                search_strategy=strategy,
                num_threads=1,
                logger=quiet,
            )
        finally:  # restoring all of sys.modules would drop what other threads imported meanwhile
            if sys.modules[stand_in.__name__] is stand_in:
                del sys.modules[stand_in.__name__]
        model = _AdditiveModel([len(options) for options in self._space.values()], self._trials)
        context.pre_tuning(2**30, _BATCH, database=self._database, cost_model=model)
        return context

    @in_turn()
    def propose(self) -> Candidate | None:
        """A candidate that has not been tried, if the search can still find one."""
        for _ in range(20):
            self._queue = [point for point in self._queue if point not in self._proposed]
            if self._queue or len(self._proposed) >= self._size:
                break
            self._context = self._context or self._start()
            candidates = self._context.generate_measure_candidates() or []
            self._queue = [tuple(decision for _, decision in _decisions(c.sch.trace)) for c in candidates]
        if not self._queue:
            return None
        self._proposed.add(point := self._queue.pop(0))
        return {name: options[position] for (name, options), position in zip(self._space.items(), point, strict=True)}

    @in_turn()
    def tell(self, choices: Candidate, ratio: float) -> None:
        """Learns a result, of this run or an earlier one."""
        point = tuple(list(options).index(choices[name]) for name, options in self._space.items())
        self._proposed.add(point)
        self._trials[point] = min(ratio, _FAILED)
        schedule = s_tir.Schedule(self._module)
        self._sample(schedule, point)
        self._database.commit_tuning_record(
            meta_schedule.database.TuningRecord(schedule.trace, self._workload, [self._trials[point]])
        )

    def covers(self, choices: Candidate) -> bool:
        return choices.keys() == self._space.keys() and all(choices[name] in self._space[name] for name in choices)
