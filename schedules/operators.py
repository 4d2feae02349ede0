"""Finds the schedule of each operator."""

from collections.abc import Callable
from typing import Any

from tvm_rnn.ops.base import Operator
from tvm_rnn.ops.convolution import Convolution
from tvm_rnn.ops.decoding import Viterbi
from tvm_rnn.ops.fourier import Fourier
from tvm_rnn.ops.indices import Checked, StepOrder
from tvm_rnn.ops.linear import Lookup
from tvm_rnn.ops.recurrent import Recurrent
from tvm_rnn.ops.serial import Ranking, RunningSum, Scatter
from tvm_rnn.schedules import convolution, decoding, embedding, fourier, indices, serial, time_loop
from tvm_rnn.schedules.precision import fits_int8, shifted_table
from tvm_rnn.schedules.routine import Functions, Kernel, Signature
from tvm_rnn.schedules.settings import Settings

_SCHEDULES: dict[type, Callable[[Any, Signature, Settings, Functions], Kernel]] = {
    Recurrent: time_loop.schedule,
    Convolution: convolution.schedule,
    Lookup: embedding.schedule,
    Checked: indices.schedule_check,
    StepOrder: indices.schedule_order,
    RunningSum: serial.schedule_sum,
    Ranking: serial.schedule_ranking,
    Scatter: serial.schedule_scatter,
    Viterbi: decoding.schedule,
    Fourier: fourier.schedule,
}


def schedule(operator: Operator, signature: Signature, settings: Settings, functions: Functions) -> Kernel:
    return _SCHEDULES[type(operator)](operator, signature, settings, functions)


def is_int8(operator: Operator) -> bool:
    """Whether int8 holds all of a layer's matrices as they are."""
    if isinstance(operator, Lookup):
        return fits_int8(operator.table) or shifted_table(operator.table) is not None
    if isinstance(operator, Recurrent):
        products = [cell.input for cell in operator.cells if cell.input]
        products += [phase.dense for cell in operator.cells for phase in cell.phases()]
        return all(fits_int8(product.weight) for product in products)
    return isinstance(operator, Convolution) and fits_int8(operator.dense.weight)
