"""`tune`: first any layouts, then the precisions if there is a tolerance, and then the schedules."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from tvm_rnn import devices
from tvm_rnn.compiler import kernels, records
from tvm_rnn.compiler.options import checked_options, choose_target
from tvm_rnn.compiler.pipeline import explained, with_precisions
from tvm_rnn.compiler.tracing import program_of
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.estimator.cores import table_for
from tvm_rnn.model.source import Model
from tvm_rnn.runtime import library
from tvm_rnn.support import arguments, files
from tvm_rnn.target.description import Target
from tvm_rnn.tuning.counting import CountingBoard, device_for
from tvm_rnn.tuning.layouts import choose_layouts
from tvm_rnn.tuning.measure import Board, Farm
from tvm_rnn.tuning.precisions import Chooser
from tvm_rnn.tuning.run import Run
from tvm_rnn.tuning.whole import Whole

_SHARE_FOR_PRECISIONS = 0.75  # of the budget, at most. They gain far more than schedules do.


def tune(
    model: Model,
    device: str = "local",
    seconds: float = 120,
    *,
    trials: int | None = None,
    target: Any = None,
    precision: str | None = None,
    tolerance: float | None = None,
    inputs: Any = None,
    threads: int = 1,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, Any] | None = None,
    stream: Mapping[str, int] | None = None,
    any_chunk: bool = False,
    carry: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
    log: str | PathLike[str] | None = None,
    cluster: str | None = None,
) -> list[dict[str, Any]]:
    """Searches for faster schedules, and appends the results to the `log` folder, where `build` finds them.

    With a `tolerance`, it first chooses each layer's precision for `build(precision="auto")`, so that the largest error
    on `inputs` stays within it. It stops after `seconds`, or after trying `trials` schedules if that comes first.
    Returns a result for each layer, as docs/tuning.md describes.
    """
    started, seconds = time.monotonic(), arguments.positive("seconds", seconds)
    device, tolerance = "local" if device is None else device, arguments.optional_positive("tolerance", tolerance)
    if (trials := arguments.scalar(trials)) is not None and (type(trials) is not int or trials < 0):
        raise mismatch("trials", "a whole number of at least 0", repr(trials))
    if tolerance and inputs is None:
        raise Error("a tolerance needs `inputs`, on which to measure the error")
    if tolerance and precision not in (None, "auto"):
        raise mismatch("precision", "none or auto, as the tolerance chooses it", repr(precision))
    folder = records.DEFAULT_FOLDER if log is None else files.as_path("log", log)
    chosen = choose_target(target, device, cluster=cluster)
    device = device_for(chosen, device)
    options = checked_options(chosen, precision, threads, shapes, outputs, keep_fp32, values, stream, carry, any_chunk)
    with explained(model, options):
        program = program_of(model, options)
        kernels.workloads(program, replace(options, precision=None))  # which checks `keep_fp32`
    if not any(call.operator.tuning_key for call in program.calls):
        raise Error("the model has nothing to tune: no recurrent, dense, convolution or embedding layer")
    options = options if tolerance else with_precisions(model, program, options, folder)
    with files.scratch_folder() as scratch, _boards(chosen, device, cluster) as boards:
        farm = Farm(boards, options.target, folder)

        def whole_under(log: list[records.Record]) -> Whole:
            with explained(model, options):
                own = program_of(model, options, [log]) if log else program
            return Whole(own, options, inputs, Path(mkdtemp(dir=scratch)), farm.origin == "estimated")

        whole = choose_layouts(whole_under, farm, folder)
        if tolerance:
            whole.check_drift_counts()
        chooser = Chooser(whole, farm, tolerance, started + _SHARE_FOR_PRECISIONS * seconds) if tolerance else None
        if chooser:
            records.append(folder, chooser.choose())
            whole.options = replace(options, precision="auto", precisions=chooser.summary["precisions"])
        search = Run(whole, farm, folder, scratch, started + seconds, math.inf if trials is None else trials)
        layers, summary = search.run(chooser.accepts if chooser else bool)
        if chosen.is_bare:
            ends = {"before": chooser.trials[0].library if chooser else search.untuned, "after": search.tuned}
            summary["memory"] = {end: library.read(path).manifest["memory"] for end, path in ends.items()}
    if chooser:
        summary |= chooser.summary | {"before": summary["before"] * chooser.summary["gain"]}  # from float32
    if farm.origin == "estimated":
        summary["megahertz"] = table_for(options.target.core).megahertz
    return [layer | {"model": summary} for layer in layers]


@contextmanager
def _boards(target: Target, device: str, cluster: str | None) -> Iterator[list[Board]]:
    if target.is_bare:
        yield [CountingBoard(device, cluster)]
        return
    with devices.boards(device, cluster) as openers:
        yield list(map(Board, openers))
