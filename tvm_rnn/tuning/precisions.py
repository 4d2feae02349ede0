"""Chooses each layer's precision: the cheapest mix whose largest error on the user's inputs is within a tolerance.

A mix costs its time. On a microcontroller it costs its instructions, and its flash at a price in instructions.
"""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvm_rnn.compiler import kernels, records
from tvm_rnn.errors import Error
from tvm_rnn.schedules.weights.formats import FORMATS, FP32
from tvm_rnn.tuning import accuracy
from tvm_rnn.tuning.measure import FINAL_ROUNDS, WORTH_OF_MEMORY, Farm
from tvm_rnn.tuning.whole import Whole

Mix = Mapping[str, str]  # by layer
_LEAST_GAIN = 0.004  # of the model's time: a layer that would gain less stays float32
_BISECTIONS = 6


class Trial(NamedTuple):
    mix: Mix
    error: float
    cost: float  # as the layers' own times add up
    library: Path
    flash: int  # 0, unless it is scarce


class Chooser:
    def __init__(self, whole: Whole, farm: Farm, tolerance: float, deadline: float) -> None:
        self._whole, self._farm, self._tolerance, self._deadline = whole, farm, tolerance, deadline
        self._names = [name for name in kernels.narrowable(whole.program) if name not in whole.options.keep_fp32]
        self._times: dict[str, Mapping[str, float]] = {}  # of every node, when all layers have each precision
        self._weights: dict[str, Mapping[str, int]] = {}  # and likewise their bytes
        self._states = whole.states()
        self._results = [name for name in whole.program.graph.outputs if name not in self._states]
        self._expected: list[dict[str, np.ndarray]] = []
        self.trials: list[Trial] = []
        self.summary: dict[str, Any] = {}

    def choose(self) -> records.Record:
        """The sum of the layers' times is only a guess, so the best mix is timed as a whole, against float32."""
        best, exact, whole = self._best(), self.trials[0], self._whole
        after, before = self._farm.on_any(
            lambda board: board.compare(whole, exact.library, best.library, FINAL_ROUNDS, checked=False)
        )
        if best.mix == exact.mix or after is None or after + self._price(best.flash - exact.flash) >= before:
            best, after = exact, before
        self.summary = {
            "tolerance": self._tolerance,
            "error": best.error,
            "outputs": self._results,
            "states": self._states,
            "gain": before / after,
            "precisions": best.mix,
            "mixes": list(map(self._described, self.trials)),
        }
        key = kernels.precision_key(whole.program, whole.options)
        return records.Record(key, dict(best.mix), self._farm.origin, after, before, final=True)

    def _described(self, trial: Trial) -> dict[str, Any]:
        exact, mix = self.trials[0], {"precisions": trial.mix, "error": trial.error}
        if exact.flash:
            return mix | {"instructions": trial.cost / exact.cost, "flash": trial.flash / exact.flash}
        return mix | {"time": trial.cost / exact.cost}

    def _price(self, flash: int) -> float:
        exact = self.trials[0]
        return WORTH_OF_MEMORY * exact.cost * flash / exact.flash if exact.flash else 0

    def _best(self) -> Trial:
        """Predicts a mix's error as the root of the sum of its layers' squares, but only chooses one that was run."""
        target = self._whole.options.target
        available = [name for name, format in FORMATS.items() if not target.lacks_for(format)]
        everywhere = {precision: self._error_in_all_layers(precision) for precision in available}
        total = self.trials[0].cost

        def of_layer(name: str, precision: str) -> float:
            return self._times[precision][name] + self._price(self._weights[precision][name])

        def of_mix(trial: Trial) -> float:
            return trial.cost + self._price(trial.flash)

        gains = {
            (name, precision): gain
            for precision in self._times
            for name in self._names
            if (gain := of_layer(name, FP32.precision) - of_layer(name, precision)) > _LEAST_GAIN * total
        }
        errors = dict.fromkeys(gains, 0.0)
        if self._try(self._fastest(gains, errors, 1)).error > self._tolerance:
            for name, precision in sorted(gains, key=gains.__getitem__, reverse=True):
                # If this precision is harmless in all layers at once, no layer needs a build to measure its error.
                if (error := everywhere[precision]) < self._tolerance / 3:
                    errors[name, precision] = error / len(self._names) ** 0.5
                else:
                    errors[name, precision] = self._error_in_one_layer(name, precision, otherwise=error)
            self._bisect(lambda budget: self._fastest(gains, errors, budget))
        passed = [trial for trial in self.trials if trial.error <= self._tolerance]
        least = min(map(of_mix, passed))
        return min(
            (trial for trial in passed if of_mix(trial) <= least + _LEAST_GAIN * total),
            key=lambda trial: trial.error,
        )

    def _error_in_all_layers(self, precision: str) -> float:
        mix = dict.fromkeys(self._names, precision)
        try:
            library = self._whole.compile(precisions=mix)
        except Error:  # a weight that does not fit
            if precision == FP32.precision:
                raise
            return math.inf
        self._times[precision] = self._farm.on_any(lambda board: board.by_layer(self._whole, library))
        self._weights[precision] = self._whole.weight_bytes[library]
        return self._run(mix, library).error

    def _error_in_one_layer(self, name: str, precision: str, otherwise: float) -> float:
        return self._try({name: precision}).error if time.monotonic() < self._deadline else otherwise

    def _fastest(
        self, gains: Mapping[tuple[str, str], float], errors: Mapping[tuple[str, str], float], budget: float
    ) -> Mix:
        """The mix that gains most within an error budget, found as a knapsack.

        A layer spends its squared share of the budget. For each hundredth spent, only the best mix so far is kept.
        """
        front: list[tuple[float, float, dict[str, str]]] = [(0, 0, {})]
        for name in self._names:
            front += [
                (spent + (errors[key] / budget) ** 2, gained + gains[key], mix | {name: key[1]})
                for key in gains
                if key[0] == name
                for spent, gained, mix in front
            ]
            by_share = {
                math.ceil(100 * each[0]): each for each in sorted(front, key=lambda each: each[1]) if each[0] <= 1
            }
            front = list(by_share.values())
        return max(front, key=lambda each: each[1])[2]

    def _bisect(self, mix_for: Callable[[float], Mix]) -> None:
        """Predicted errors are inexact, so this looks for the largest budget whose mix meets the tolerance."""
        low, high = self._tolerance / 4, self._tolerance * 4
        for number in range(_BISECTIONS):
            if number > 1 and time.monotonic() > self._deadline:
                return
            budget = math.sqrt(low * high)
            low, high = (budget, high) if self._try(mix_for(budget)).error <= self._tolerance else (low, budget)

    def _try(self, narrowed: Mix) -> Trial:
        mix = dict.fromkeys(self._names, FP32.precision) | dict(narrowed)
        known = next((trial for trial in self.trials if trial.mix == mix), None)
        return known or self._run(mix, self._whole.compile(precisions=mix))

    def _run(self, mix: Mix, library: Path) -> Trial:
        cost = sum(self._times[mix.get(name, FP32.precision)][name] for name in self._times[FP32.precision])
        flash, *_ = self._farm.on_any(lambda board: board.memory(self._whole, library)) or [0]
        self.trials.append(Trial(mix, self._error(library), cost, library, flash))
        return self.trials[-1]

    def accepts(self, library: Path) -> bool:
        """Another schedule may round otherwise, so the tuned model is checked once more."""
        if (error := self._error(library)) <= self._tolerance:
            self.summary["error"] = error
        return error <= self._tolerance

    def _error(self, library: Path) -> float:
        found = self._farm.on_any(lambda board: board.outputs(library, self._whole.calls))
        if not self._expected:
            self._expected = found
            self._check_expected()
        errors = (
            accuracy.largest_error(ours[name], exact[name])
            for ours, exact in zip(found, self._expected, strict=True)
            for name in self._results
        )
        return max(errors, default=0)

    def _check_expected(self) -> None:
        for name in self._results:
            chunks, lag = [y[name] for y in self._expected], self._whole.manifest["stream"].get("outputs", {}).get(name)
            if any(np.isnan(y).any() for y in chunks):
                raise Error(f"output {name!r} has NaN in float32 on these `inputs`, so its error cannot be measured")
            if lag and lag["axis"] is not None and sum(y.shape[lag["axis"]] for y in chunks) <= lag["delay"]:
                raise Error(f"`inputs` are too short to measure an error: {name!r} lags by {lag['delay']} frames")
