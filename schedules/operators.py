"""Finds the schedule of each operator that is not left to Relax."""

from collections.abc import Callable
from typing import Any

from tvm_rnn.ops.indices import Checked, StepOrder
from tvm_rnn.ops.linear import Dense, Embedding
from tvm_rnn.ops.recurrent import Recurrent
from tvm_rnn.schedules import dense, embedding, indices, time_loop
from tvm_rnn.schedules.routine import Kernel, Program, Signature
from tvm_rnn.schedules.settings import Settings

_SCHEDULES: dict[type, Callable[[Any, Signature, Settings, Program], Kernel]] = {
    Recurrent: time_loop.schedule,
    Dense: dense.schedule,
    Embedding: embedding.schedule,
    Checked: indices.schedule_check,
    StepOrder: indices.schedule_order,
}


def schedule(operator: object, signature: Signature, settings: Settings, program: Program) -> Kernel:
    return _SCHEDULES[type(operator)](operator, signature, settings, program)
