"""Finds the schedule of each operator."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_rnn.ops.base import Operator
from tvm_rnn.ops.convolution import Convolution
from tvm_rnn.ops.decoding import Viterbi
from tvm_rnn.ops.deferred import Deferred
from tvm_rnn.ops.fourier import Fourier
from tvm_rnn.ops.gathering import Gathered
from tvm_rnn.ops.indices import Checked, StepOrder
from tvm_rnn.ops.linear import Linear, Lookup
from tvm_rnn.ops.narrow import NarrowRun
from tvm_rnn.ops.parameters import Parameter, Parameters
from tvm_rnn.ops.recurrent import Recurrent
from tvm_rnn.ops.rings import Recall
from tvm_rnn.ops.serial import Ranking, Running, Scatter
from tvm_rnn.schedules.convolution import chunks
from tvm_rnn.schedules.narrow import blocks
from tvm_rnn.schedules.recurrent import time_loop
from tvm_rnn.schedules.routine import Functions, Kernel, Signature
from tvm_rnn.schedules.settings import Settings
from tvm_rnn.schedules.special import decoding, embedding, fourier, gathering, indices, rings, serial
from tvm_rnn.schedules.weights import deferring
from tvm_rnn.schedules.weights.formats import INT8, Format, Hope
from tvm_rnn.schedules.weights.sparsity import with_zeros

SCHEDULES: dict[type, Callable[[Any, Signature, Settings, Functions], Kernel]] = {
    Recurrent: time_loop.schedule,
    Convolution: chunks.schedule,
    Lookup: embedding.schedule,
    Checked: indices.schedule_check,
    StepOrder: indices.schedule_order,
    Running: serial.schedule_running,
    Ranking: serial.schedule_ranking,
    Scatter: serial.schedule_scatter,
    Viterbi: decoding.schedule,
    Fourier: fourier.schedule,
    NarrowRun: blocks.schedule,
    Recall: rings.schedule,
    Gathered: gathering.schedule,
}
_FORMATS: dict[type, Callable[[Any, Format, np.ndarray], Format]] = {
    Convolution: chunks.format_for,
    Lookup: embedding.format_for,
}


def schedule(operator: Operator, signature: Signature, settings: Settings, functions: Functions) -> Kernel:
    return SCHEDULES[type(operator)](operator, signature, settings, functions)


def kernel(
    operator: Operator, signature: Signature, settings: Settings, functions: Functions, values: Parameters
) -> Kernel:
    """Like `schedule`, and also for weights that are an operand, or that may be swapped."""
    if isinstance(operator, Recurrent) and "weights" in operator.controls:
        inner = replace(operator, controls=tuple(name for name in operator.controls if name != "weights"))
        place = 1 + len(operator.states) + operator.controls.index("weights")
        return deferring.packing_in_each_call(schedule(inner, signature, settings, functions), place, values, functions)
    if not (hopes := _hopes(operator, settings, values)):
        return schedule(operator, signature, settings, functions)
    hoped = {**settings.formats, **{name: hope.format for name, hope in hopes.items()}}
    fast = schedule(operator, signature, replace(settings, formats=hoped), functions)
    plain = schedule(operator, signature, replace(settings, choices=settings.choices.apart()), functions)
    return deferring.either(np.stack([hope.holds for hope in hopes.values()]).all(), fast, plain, values, functions)


def _hopes(operator: Operator, settings: Settings, values: Parameters) -> dict[str, Hope]:
    found: dict[str, Hope | None] = {}
    for name, format in settings.formats.items():
        if isinstance(weight := values[Parameter(name, ())], Deferred) and not isinstance(operator, Lookup):
            own = None
            if isinstance(operator, Convolution) and not settings.machine.is_small:  # which has no Winograd's method
                own = chunks.hoped(operator, format, weight)
            found[name] = own or format.hoped(weight)
    return {name: hope for name, hope in found.items() if hope}


def _products(operator: Operator) -> list[Linear]:
    if isinstance(operator, Recurrent):
        return [dense for cell in operator.cells for dense in (cell.input, *(p.dense for p in cell.phases())) if dense]
    if isinstance(operator, Lookup):
        return [Linear(operator.table, operator.bias)]
    return [operator.dense] if isinstance(operator, Convolution) else []


def weights(operator: Operator, values: Parameters) -> list[np.ndarray]:
    return [values[part] for dense in _products(operator) for part in (dense.weight, dense.bias) if part is not None]


def formats(operator: Operator, wanted: Format, values: Parameters) -> dict[str, Format]:
    """For each of a layer's matrices. This is the one place where values bear on a kernel."""
    format_for = _FORMATS.get(type(operator), lambda _, wanted, weight: wanted.fitted(weight))
    names = dict.fromkeys(dense.weight.name for dense in _products(operator) if isinstance(dense.weight, Parameter))
    matrices = {name: values[Parameter(name, ())] for name in names}
    fitted = {name: format_for(operator, wanted, matrix) for name, matrix in matrices.items()}
    return fitted if isinstance(operator, Lookup) else {n: with_zeros(fitted[n], matrices[n]) for n in names}


def density(operator: Operator, values: Parameters) -> float:
    """The share of a layer's weights that are not zero."""
    matrices = [values[dense.weight] for dense in _products(operator)]
    if any(isinstance(matrix, Deferred) for matrix in matrices):
        return 1.0
    size = sum(matrix.size for matrix in matrices)
    return sum(int(np.count_nonzero(matrix)) for matrix in matrices) / size if size else 1.0


def is_int8(operator: Operator, values: Parameters) -> bool:
    """Whether int8 holds all of a layer's matrices as they are."""
    is_shifted = isinstance(operator, Lookup) and INT8.needs_shift(values[operator.table])
    return is_shifted or all(INT8.holds(values[dense.weight]) for dense in _products(operator))
