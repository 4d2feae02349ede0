"""Puts NEON instructions in the order in which a core can issue them. LLVM then only assigns the registers.

On Cortex-A53 and A55 a 128-bit load holds up the multiplier for two cycles. The same bytes come almost free as a
vector load of the low half, an integer load of the high half and an insert, each issued beside something else. LLVM's
models of these cores do not know that. On any core, it starts more activations than it has registers for.
"""

import math
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.schedules.backends.arm.instructions import pinned, reach
from tvm_rnn.schedules.backends.arm.registers import REGISTER, Reading, VectorOp, rewritten
from tvm_rnn.schedules.backends.assembly import assembly
from tvm_rnn.schedules.lowering import Location, substitute


class Pipeline(NamedTuple):
    """Two instructions issue together if they share no unit. Latencies are in issue cycles."""

    units: Mapping[str, str]
    latency: int  # of arithmetic
    fused_latency: int  # of a multiply-add, except into the accumulator of the next
    load_bytes: Mapping[str, int]  # by role, for the operands that are best not loaded one register at a time
    registers: int = 31  # LLVM makes copies and spills if it has none to spare
    spelled: Callable[[Expr], Expr] = lambda code: code  # chooses an instruction that LLVM would not
    copied: Collection[str] = ()  # the roles whose values take longer to load again than to copy
    widened: Callable[[Expr], Expr | None] = lambda code: None

    @property
    def splits_loads(self) -> bool:
        return "insert" in self.units


UNITS = {"arithmetic": "ab", "load": "m", "store": "m", "prefetch": "m"}  # a letter for each
_LOAD_LATENCY, _DIVISION_LATENCY, _DIVISION_INTERVAL = 3, 13, 10
# An instruction that issues ahead of older ones must leave them a free register for every so many that it passes.
_PATIENCE = 32


class _Policy(NamedTuple):
    priorities: tuple[str, ...]
    reserve: int  # registers that a load which starts a new chain of arithmetic must leave for those under way


# Which serves best depends on whether loads, arithmetic or registers are the bottleneck, so each is tried.
_POLICIES = [
    _Policy(priorities, reserve)
    for priorities in (
        ("arithmetic", "store", "prefetch", "high", "load", "insert"),
        ("arithmetic", "store", "high", "insert", "load", "prefetch"),
        ("prefetch", "high", "load", "arithmetic", "store", "insert"),
    )
    for reserve in (1, 5)
]


@dataclass(eq=False)
class _Slot:
    kind: str
    statement: tirx.Stmt
    place: int  # the arithmetic that precedes it in the functions
    latency: int
    sources: list["_Slot"] = field(default_factory=list)  # whose results it reads
    after: list["_Slot"] = field(default_factory=list)  # that must only have been issued
    accumulator: "_Slot | None" = None
    divides: bool = False
    registers: int = 1  # of the vector file, that its result takes


def ordered(function: tirx.PrimFunc, pipeline: Pipeline, roles: Mapping[str, str]) -> tirx.PrimFunc:
    def write(instructions: list[VectorOp]) -> list[tirx.Stmt]:
        slots = _slots(instructions, pipeline)
        policies = _POLICIES if pipeline.splits_loads else _POLICIES[:2]
        cycles = min((_Core(slots, pipeline, policy).issue() for policy in policies), key=len)
        pairs = (sorted(cycle, key=lambda slot: slot.kind != "arithmetic") for cycle in cycles)  # as they were measured
        return [slot.statement for pair in pairs for slot in pair]

    load_bytes = {name: pipeline.load_bytes.get(role, REGISTER) for name, role in roles.items()}
    copied = [name for name, role in roles.items() if role in pipeline.copied]
    return rewritten(function, write, Reading(load_bytes, copied, pipeline.widened))


def _slots(instructions: list[VectorOp], pipeline: Pipeline) -> list[_Slot]:
    parts: dict[VectorOp, list[_Slot]] = {}
    loads: list[_Slot] = []  # since the last store
    unused: set[VectorOp] = set()
    latest: list[_Slot] = []
    place = 0
    for instruction in instructions:
        kind, sources = instruction.kind, [parts[source][-1] for source in instruction.sources]
        if instruction.address:
            parts[instruction] = _load(instruction, instruction.address, pipeline, place)
            loads += parts[instruction][:2]
            unused.add(instruction)
        elif kind == "store":  # it may be to memory that an earlier load reads
            parts[instruction] = [_Slot(kind, instruction.code, place, 0, sources, loads, registers=0)]
            loads = parts[instruction][:]
        elif kind == "prefetch":
            parts[instruction] = [_Slot(kind, instruction.code, place, 0, after=latest, registers=0)]
        elif kind == "carried":
            parts[instruction] = [_Slot(kind, instruction.statement(), place, 0)]
        else:
            latency = {"fused": pipeline.fused_latency, "division": _DIVISION_LATENCY}.get(kind, pipeline.latency)
            total = parts[instruction.accumulator][-1] if instruction.accumulator else None
            latest = [
                _Slot(
                    "arithmetic", _pinned(instruction, pipeline), place, latency, sources, [], total, kind == "division"
                )
            ]
            parts[instruction], place = latest, place + 1
            # A load holds a register, so it waits until the arithmetic that its first user needs is under way.
            for load in unused.intersection(instruction.sources):
                needed = [source for source in sources if source.kind == "arithmetic"]
                if load is instruction.accumulator and pipeline.splits_loads:  # its three parts must start sooner
                    needed = [
                        earlier for source in needed for earlier in source.sources if earlier.kind == "arithmetic"
                    ]
                parts[load][0].after = needed
                unused.remove(load)
    return [slot for slots in parts.values() for slot in slots]


def _load(load: VectorOp, address: Location, pipeline: Pipeline, place: int) -> list[_Slot]:
    dtype, size = load.code.ty.dtype, np.dtype(str(address.buffer.dtype)).itemsize
    if not pipeline.splits_loads or dtype.itemsize < REGISTER // 2:
        return [_Slot("load", load.statement(), place, _LOAD_LATENCY, registers=-(-dtype.itemsize // REGISTER))]
    pointer, offset = reach(tirx.address_of(tirx.BufferLoad(address.buffer, [address.base])), address.offset * size)

    def read(kind: str, result: tirx.Var, register: str, skipped: int = 0) -> _Slot:
        text, constraints = f"ldr ${{0:{register}}}, [$1, $2]", "=r,r,i" if register == "x" else "=w,r,i"
        code = assembly(str(result.ty.dtype), text, constraints, pointer, offset + skipped)
        return _Slot(kind, tirx.Bind(result, code), place, _LOAD_LATENCY, registers=int(register != "x"))

    if dtype.itemsize < REGISTER:
        return [read("load", load.result, "d")]
    low, high = tirx.Var("low", load.code.ty), tirx.Var("high", "int64")
    halves = [read("load", low, "d"), read("high", high, "x", 8)]
    halves[1].after = halves[:1]
    whole = assembly(str(dtype), "ins $0.d[1], $2", "=w,0,r", low, high)
    return [*halves, _Slot("insert", tirx.Bind(load.result, whole), place, 2, halves)]


def _pinned(instruction: VectorOp, pipeline: Pipeline) -> tirx.Stmt:
    """Empty assembly on the accumulator before it, and on the result after it, leaves an instruction one place."""

    def pin(value: Expr) -> Expr:
        return pinned(value) if value.ty.dtype.itemsize == REGISTER else value

    code = instruction.code
    if total := instruction.accumulator:
        code = substitute(code, {total.result: pin(total.result)})
    return tirx.Bind(instruction.result, pin(pipeline.spelled(code)))


class _Core:
    """Plays the core, a cycle at a time, and gives it the most urgent pair of instructions that it can take."""

    def __init__(self, slots: list[_Slot], pipeline: Pipeline, policy: _Policy) -> None:
        self._pipeline, self._policy = pipeline, policy
        self._numbers = {slot: number for number, slot in enumerate(slots)}
        self._left = len(slots)
        self._places = dict.fromkeys(slot.place for slot in slots if slot.kind == "arithmetic")  # still to be issued
        self._issued: dict[_Slot, int] = {}  # the cycle of each
        self._uses = Counter(source for slot in slots for source in slot.sources)  # that are still to come
        self._waiting = {slot: len(slot.sources) + len(slot.after) for slot in slots}
        self._followers: dict[_Slot, list[_Slot]] = defaultdict(list)
        self._free: dict[str, list[_Slot]] = defaultdict(list)  # those that wait for nothing but time, by kind
        self._registers = self._divider_free = 0
        for slot in slots:
            for earlier in (*slot.sources, *slot.after):
                self._followers[earlier].append(slot)
            if not self._waiting[slot]:
                self._free[slot.kind].append(slot)

    def issue(self) -> list[list[_Slot]]:
        cycles = [[self._take(slot, -1) for slot in list(self._free["carried"])]]
        while self._left:
            pair: list[_Slot] = []
            while len(pair) < 2 and (slot := self._choose(pair, len(cycles))):
                pair.append(self._take(slot, len(cycles)))
            cycles.append(pair)
        return cycles

    def _choose(self, beside: list[_Slot], cycle: int) -> _Slot | None:
        units, oldest = self._pipeline.units, next(iter(self._places), math.inf)
        taken = {unit for slot in beside for unit in units[slot.kind]}
        # An insert that does not go beside a load may have to take a cycle from arithmetic.
        first = ("insert",) if beside and beside[0].kind == "load" else ()
        for kind in (*first, *self._policy.priorities):
            for slot in self._free[kind] if taken.isdisjoint(units.get(kind, "")) else ():
                if self._is_ready(slot, cycle) and self._has_room(slot, oldest):
                    return slot
        return None

    def _is_ready(self, slot: _Slot, cycle: int) -> bool:
        def latency(source: _Slot) -> int:
            return min(source.latency, self._pipeline.latency) if source is slot.accumulator else source.latency

        has_operands = all(self._issued[source] + latency(source) <= cycle for source in slot.sources)
        return has_operands and (not slot.divides or self._divider_free <= cycle)

    def _growth(self, slot: _Slot) -> int:
        """In the vector registers that are in use."""
        return slot.registers - sum(source.registers for source in slot.sources if self._uses[source] == 1)

    def _has_room(self, slot: _Slot, oldest: float) -> bool:
        overtaken = slot.place - oldest
        margin = overtaken / _PATIENCE + self._policy.reserve * (slot.kind == "load" and not slot.after)
        return overtaken <= 0 or self._growth(slot) <= 0 or self._registers + margin < self._pipeline.registers

    def _take(self, slot: _Slot, cycle: int) -> _Slot:
        self._registers += self._growth(slot)
        self._uses.subtract(slot.sources)
        self._free[slot.kind].remove(slot)
        self._left -= 1
        if slot.kind == "arithmetic":
            del self._places[slot.place]
        self._issued[slot] = cycle
        if slot.divides:
            self._divider_free = cycle + _DIVISION_INTERVAL
        for follower in self._followers[slot]:
            self._waiting[follower] -= 1
            if not self._waiting[follower]:
                insort(self._free[follower.kind], follower, key=self._numbers.__getitem__)
        return slot
