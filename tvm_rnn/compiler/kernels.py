"""Schedules every call of a program, with the tuning record that fits it or else the defaults."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm_rnn.compiler import formulas, records
from tvm_rnn.compiler.options import Options
from tvm_rnn.compiler.program import Buffer, FusedCall, OperatorCall, Program, Statement
from tvm_rnn.errors import Error, mismatch, one_of
from tvm_rnn.model.sizes import simplified
from tvm_rnn.ops.base import Shape
from tvm_rnn.schedules import operators
from tvm_rnn.schedules.routine import Arena, Functions, Signature
from tvm_rnn.schedules.settings import Choices, Settings

Logs = Sequence[Sequence[records.Record]]  # searched in order


class Invocation(NamedTuple):
    """A kernel, and what it takes after the tensors that it reads and writes."""

    symbol: str
    sizes: Shape
    own: Sequence[Arena | Buffer] = ()  # an operator's constants and scratch. It also takes the call's context.


@dataclass
class Scheduled:
    functions: Functions = field(default_factory=Functions)
    invocations: dict[Statement, Invocation] = field(default_factory=dict)
    layers: list[dict[str, Any]] = field(default_factory=list)  # what `inspect` reports
    spaces: list[Mapping[str, Sequence[int | str]]] = field(default_factory=list)  # each layer's options


def workload(call: OperatorCall, options: Options) -> records.Workload | None:
    """The key of a call's tuning records, if it has anything to tune."""
    if (key := call.operator.tuning_key) is None:
        return None
    steps, batch = call.sizes[0], call.sizes[-1] if key.batched else None
    return {
        "operator": key.kind,
        "widths": key.widths,
        "batch": "any" if not isinstance(batch, int) else "one" if batch <= 1 else "few" if batch < 8 else "many",
        "single_step": isinstance(steps, int) and steps <= 1,
        "precision": "fp32" if call.label.name in options.keep_fp32 else options.precision,
        "threads": options.threads,
        "core": options.target.core,
    }


def check_keep_fp32(program: Program, options: Options) -> None:
    names = [call.label.name for call in program.calls if call.operator.tuning_key]
    for name in options.keep_fp32:
        if name not in names:
            raise mismatch("a layer in keep_fp32", one_of(dict.fromkeys(names)), repr(name))


def schedule(program: Program, options: Options, logs: Logs) -> Scheduled:
    check_keep_fp32(program, options)
    result = Scheduled()
    for statement in program.walk():
        if isinstance(statement, OperatorCall):
            result.invocations[statement] = _operator(statement, options, logs, result)
        elif isinstance(statement, FusedCall):
            function, sizes = formulas.kernel(statement, options.target.machine)
            result.invocations[statement] = Invocation(result.functions.add("fused", function, True).name_hint, sizes)
    return result


def _operator(call: OperatorCall, options: Options, logs: Logs, result: Scheduled) -> Invocation:
    name, key = call.label.name, workload(call, options)
    record = next(filter(None, (records.best(log, key) for log in logs)), None) if key else None
    choices = Choices(record.choices if record else {})
    settings = Settings(options.target.machine, key["precision"] if key else "fp32", options.threads, choices)
    try:
        kernel = operators.schedule(call.operator, Signature(call.outputs, call.sizes), settings, result.functions)
    except Error as error:
        raise Error(f"{name}: {error}") from None
    if stale := [choice for choice, made in choices.made.items() if choices.given.get(choice, made) != made]:
        warnings.warn(f"{name}: its record's {', '.join(stale)} no longer applies: tune again", stacklevel=2)
    if key:
        origin = record.origin if record else "default"
        result.layers.append({"name": name, "workload": key, "schedule": origin, "choices": choices.made})
        result.spaces.append(choices.space)
    symbol = result.functions.add("kernel", kernel.function, exported=True).name_hint
    return Invocation(symbol, call.sizes, [kernel.constants, Buffer(simplified(kernel.scratch))])
