"""Rewrites a program to hold nothing twice, for machines whose memory is scarce."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tvm_rnn.compiler.program import (
    Begin,
    Buffer,
    Copy,
    Learn,
    OperatorCall,
    Program,
    Require,
    State,
    Statement,
    Update,
    View,
)
from tvm_rnn.model.sizes import equals


def economise(program: Program) -> None:
    if program.states and (program.graph.time or program.graph.carry):
        _begin_in_place(program)
    for statements in [program.statements, *(body for statement in program.walk() for body in statement.bodies)]:
        # The last goes first, so that what a state is copied to is known to be its update.
        for copy in [statement for statement in reversed(statements) if _is_whole_copy(statement)]:
            if needless := _needless(program, statements, copy):
                statements[:] = [statement for statement in statements if statement not in needless]
                _replace(program, copy.writes[0].buffer, copy.reads[0].buffer)


def _begin_in_place(program: Program) -> None:
    """A library for streams keeps no second home for its states, neither spare workspace nor zeros among its constants.

    A call that stands alone must then bring room for a state.
    """
    program.facts["needs_state"] = True
    for state in program.states:
        start = state.initial.buffer
        is_zero = isinstance(start.data, np.ndarray) and not any(start.data.tobytes())
        if not state.in_place and (is_zero or start in program.inputs):
            program.statements.insert(0, Begin([] if is_zero else [state.initial], [View(state)], state))
            state.in_place = True
        if state.in_place:
            state.initial = View(Buffer(0))


def _touched(program: Program, statements: Sequence[Statement]) -> Iterator[Buffer]:
    return (view.buffer for statement in program.walk(statements) for view in (*statement.reads, *statement.writes))


def _is_whole_copy(statement: Statement) -> bool:
    views = *statement.reads, *statement.writes
    return isinstance(statement, Copy) and all(
        equals(view.offset, 0) and equals(view.buffer.bytes, statement.bytes) for view in views
    )


def _needless(program: Program, statements: list[Statement], copy: Statement) -> list[Statement]:
    """The copies that go if a new buffer takes over the one that it starts as, such as before a part is overwritten.

    The old one must be dead by then, or else lie unused until the new one is copied back to it.
    """
    old, new, place = copy.reads[0].buffer, copy.writes[0].buffer, statements.index(copy)
    at_end = [view.buffer for update in _updates(program) for view in update.reads]
    at_end += [state.initial.buffer for state in program.states]
    at_end += [output.view.buffer for output in program.outputs.values()]
    everywhere = Counter(_touched(program, program.statements))

    def is_only_in(buffer: Buffer, part: Sequence[Statement]) -> bool:
        """In a loop or a branch, that rules out any use outside it."""
        return Counter(_touched(program, part))[buffer] == everywhere[buffer]

    if isinstance(new, State) or not is_only_in(new, statements[place:]):
        return []
    for back, statement in enumerate(statements[place + 1 :], place + 1):
        if old in _touched(program, [statement]):
            is_back = _is_whole_copy(statement) and list(_touched(program, [statement])) == [new, old]
            return [copy, statement] * (is_back and new not in at_end and is_only_in(new, statements[: back + 1]))
    if old in at_end or old.data is not None or old in program.inputs or not is_only_in(old, statements):
        return []
    if new in at_end and statements is not program.statements:
        return []
    if isinstance(old, State):
        return [copy] * (statements is program.statements and _may_change(program, old, new, statements[place:]))
    # A caller may leave any other output out for nothing, as long as nothing reads it.
    return [copy] * all(output.is_final_state for output in program.outputs.values() if output.view.buffer is new)


def _updates(program: Program) -> list[Update]:
    return [statement for statement in program.walk() if isinstance(statement, Update)]


def _may_change(program: Program, state: State, new: Buffer, rest: Sequence[Statement]) -> bool:
    """Whether the state is sure to end as `new`. A call that is refused must leave it alone."""
    own = [update for update in _updates(program) if update.state is state]
    is_update = len(own) == 1 and own[0] in rest and own[0].reads[0].buffer is new
    return state.in_place and is_update and not any(map(_may_refuse, program.walk(rest)))


def _may_refuse(statement: Statement) -> bool:
    is_check = isinstance(statement, OperatorCall) and bool(statement.operator.refusal)
    return is_check or isinstance(statement, Require | Learn)


def _replace(program: Program, old: Buffer, new: Buffer) -> None:
    def moved(view: View) -> View:
        return view._replace(buffer=new) if view.buffer is old else view

    for statement in program.walk():
        statement.reads, statement.writes = list(map(moved, statement.reads)), list(map(moved, statement.writes))
    for state in program.states:
        state.initial = moved(state.initial)
    program.outputs = {name: output._replace(view=moved(output.view)) for name, output in program.outputs.items()}
