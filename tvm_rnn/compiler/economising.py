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
        for copy in [statement for statement in reversed(statements) if isinstance(statement, Copy)]:
            if _is_needless(program, statements, copy):
                statements.remove(copy)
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


def _is_needless(program: Program, statements: list[Statement], copy: Copy) -> bool:
    """Whether it starts a new buffer with the whole of one that is then dead, as before a part is overwritten."""
    views, place = (*copy.reads, *copy.writes), statements.index(copy)
    if not all(equals(view.offset, 0) and equals(view.buffer.bytes, copy.bytes) for view in views):
        return False
    old, new = (view.buffer for view in views)
    updates = [statement for statement in program.walk() if isinstance(statement, Update)]
    at_end = [view.buffer for update in updates for view in update.reads]
    at_end += [state.initial.buffer for state in program.states]
    at_end += [output.view.buffer for output in program.outputs.values()]
    # In a loop or a branch, neither may be used outside it.
    everywhere, earlier = Counter(_touched(program, program.statements)), Counter(_touched(program, statements[:place]))
    later = Counter(_touched(program, statements[place + 1 :]))
    is_top = statements is program.statements
    if old in at_end or everywhere[old] > earlier[old] + 1 or everywhere[new] > later[new] + 1:
        return False
    if old.data is not None or old in program.inputs or isinstance(new, State) or (new in at_end and not is_top):
        return False
    if not isinstance(old, State):  # a caller may leave an output out for nothing while nothing reads it
        return all(output.is_final_state for output in program.outputs.values() if output.view.buffer is new)
    own = [update for update in updates if update.state is old]
    is_update = len(own) == 1 and own[0] in statements and own[0].reads[0].buffer is new
    may_refuse = any(map(_may_refuse, program.walk(statements[place:])))  # a refused call leaves the state alone
    return "needs_state" in program.facts and old.in_place and is_top and is_update and not may_refuse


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
