"""Decides where every buffer lives: with the caller, among the constants, or in the workspace."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tvm_rnn.compiler.kernels import Invocation
from tvm_rnn.compiler.program import Begin, Buffer, OperatorCall, Program, Repeat, State, Statement, Update, View
from tvm_rnn.compiler.workspace import Workspace, in_slots, packed
from tvm_rnn.model.sizes import equals, mentions, simplified
from tvm_rnn.ops.deferred import Deferred
from tvm_rnn.ops.parameters import Parameters
from tvm_rnn.schedules.routine import Arena

Item = Buffer | Arena
Variants = Sequence[Mapping[Statement, Invocation]]


@dataclass
class Placement:
    places: dict[Item, tuple[str, int]] = field(default_factory=dict)  # (area, index or offset)
    workspace: Workspace = field(default_factory=Workspace)  # which has the offsets in that area
    stand_ins: list[int] = field(default_factory=list)  # the inputs that have room there, as they may be absent
    skippable: dict[Buffer, int] = field(default_factory=dict)  # outputs whose statements serve nothing else
    starting: set[Statement] = field(default_factory=set)  # those that serve only the states' initial values
    data: bytearray = field(default_factory=bytearray)
    swapped: dict[int, Deferred] = field(
        default_factory=dict
    )  # the bytes that follow from swappable weights, by offset

    @property
    def swapped_size(self) -> int:
        return sum(part.size for part in self.swapped.values())


def plan(
    program: Program, variants: Variants, optional: Iterable[int], is_small: bool, data: bytearray | None = None
) -> Placement:
    """The `optional` inputs may be absent. The constants are added to any `data`."""
    placement = Placement({buffer: ("input", index) for index, buffer in enumerate(program.inputs)})
    placement.data = placement.data if data is None else data
    placement.places |= {state: ("state", index) for index, state in enumerate(program.states)}
    placement.stand_ins = [index for index in optional if not _only_begins(program, index)]
    uses = _uses(program.statements, variants, set(program.inputs))
    updates = [view for statement in program.walk() if isinstance(statement, Update) for view in statement.reads]
    uses.append(list(_buffers([*(output.view for output in program.outputs.values()), *updates])))
    _store_constants(placement, [item for used in uses for item in used], program.graph.parameters)
    for index, (_, view, size, *_) in enumerate(program.outputs.values()):
        if equals(view.offset, 0) and equals(size, view.buffer.bytes):
            placement.places.setdefault(view.buffer, ("output", index))
    _lay_out(placement, program, uses, is_small)
    placement.skippable = _skippable(program, placement)
    placement.starting = _starting(program)
    return placement


def _only_begins(program: Program, index: int) -> bool:
    """Whether an optional input's only use is to begin states, which can as well be cleared if it is absent."""
    buffer, fill = program.inputs[index], program.graph.inputs[index].fill
    readers = [statement for statement in program.walk() if buffer in _buffers(statement.reads)]
    is_output = buffer in _buffers(output.view for output in program.outputs.values())
    return bool(readers) and all(isinstance(each, Begin) for each in readers) and not is_output and equals(fill, 0)


def _starting(program: Program) -> set[Statement]:
    needed, found = {output.view.buffer for output in program.outputs.values()}, set()
    for statement in reversed(program.statements):
        is_check = isinstance(statement, OperatorCall) and statement.operator.refusal
        is_unread = needed.isdisjoint(view.buffer for view in statement.writes)
        if isinstance(statement, Begin) or (statement.writes and not is_check and is_unread):
            found.add(statement)
        else:
            needed.update(view.buffer for inner in program.walk([statement]) for view in inner.reads)
    return found


def _buffers(views: Iterable[View]) -> Iterator[Buffer]:
    for view in views:
        yield view.buffer
        if isinstance(view.buffer, State):
            yield from _buffers([view.buffer.initial])


def _uses(statements: Sequence[Statement], variants: Variants, seen: set[Item]) -> list[list[Item]]:
    """What each statement touches, in order.

    What a loop takes from outside is still needed when a pass ends, and so is what its passes fill in part by part.
    """
    uses = []
    for statement in statements:
        own = [item for invocations in variants if statement in invocations for item in invocations[statement].own]
        uses.append([*_buffers([*statement.reads, *statement.writes]), *own])
        if isinstance(statement, Repeat):
            written = (view for inner in statement.body for view in inner.writes)
            uses[-1] += [view.buffer for view in written if mentions(view.offset, statement.counter)]
        seen.update(uses[-1])
        earlier = set(seen) if isinstance(statement, Repeat) else set()
        inner = [used for body in statement.bodies for used in _uses(body, variants, seen)]
        uses += [*inner, [item for used in (uses[-1], *inner) for item in used if item in earlier]]
    return uses


def _lay_out(placement: Placement, program: Program, uses: Sequence[Sequence[Item]], is_small: bool) -> None:
    """Gives the workspace to the stand-ins, which are filled first, and to the buffers that have no other place."""
    stand_ins = [program.inputs[index] for index in placement.stand_ins]
    left = [item for used in uses for item in used if isinstance(item, Buffer) and item not in placement.places]
    placement.places |= dict.fromkeys(left, ("workspace", 0))
    sizes = {buffer: simplified(program.most(buffer.bytes)) for buffer in (*stand_ins, *left)}
    own = [stand_ins, *([item for item in used if isinstance(item, Buffer) and item in sizes] for used in uses)]
    placement.workspace = packed(own, sizes) if is_small else in_slots([*own, stand_ins], sizes)


def _skippable(program: Program, placement: Placement) -> dict[Buffer, int]:
    needed = {buffer for statement in program.walk() for buffer in _buffers(statement.reads)}
    needed.update(view.buffer for statement in program.walk() if statement.writes[1:] for view in statement.writes)
    own = {}
    for index, output in enumerate(program.outputs.values()):
        if placement.places[output.view.buffer] == ("output", index):
            own[output.view.buffer] = index
        else:
            needed.update(_buffers([output.view]))
    return {buffer: index for buffer, index in own.items() if buffer not in needed}


def _store_constants(placement: Placement, items: list[Item], values: Parameters) -> None:
    """Equal contents are stored once, which is how variants share their weights."""
    places: dict[Hashable, tuple[str, int]] = {}
    for item in dict.fromkeys(items):
        arena = item if isinstance(item, Arena) else Arena()
        if isinstance(item, Buffer):
            if item.data is None:
                continue
            arena.store(item.data)
        data = arena.filled(values)
        key = data.key if isinstance(data, Deferred) else data.tobytes()
        if key not in places and isinstance(data, Deferred):
            places[key] = "weights", placement.swapped_size
            placement.swapped[placement.swapped_size] = data
        elif key not in places:
            places[key] = "constant", len(placement.data)
            placement.data += data.data
        placement.places[item] = places[key]
