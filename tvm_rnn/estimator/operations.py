"""Joins an instruction with a core's table, to make the simulator's Operation."""

from tvm_rnn.estimator.cores import ALU, CoreTable, Cost, Pipe, V
from tvm_rnn.estimator.instructions import ZERO, Sum, decode, has_address

# As in simulator.h.
_ROLES = {
    "load": 1,
    "lane load": 1,
    "atomic": 1,
    "store": 2,
    "prefetch": 3,
    "far prefetch": 4,
    "conditional": 5,
    "indirect": 6,
}
_SOURCES, _RESULTS, _USES = 6, 4, 2
_ATOMIC = 12  # cycles, assumed
_UNKNOWN = Cost(20, ALU | V, 80)  # dear enough to be noticed

Use = tuple[int, int]  # pipes, and slots among them


def operation(word: int, core: CoreTable) -> list[int]:
    """The fields of an Operation, in order."""
    instruction = decode(word)
    kind, size = instruction.kind, instruction.size
    if kind in ("load", "lane load", "store", "atomic", "prefetch", "far prefetch"):
        latency, late, uses = _access(kind, size, instruction.vector, core)
    else:
        cost = _UNKNOWN if kind == "unknown" else core.costs["branch" if kind in _ROLES else kind]
        latency, late = cost.latency, 0 if cost.chained is None else cost.latency - cost.chained
        slots = -(-cost.slots * size // 16) if instruction.vector and kind != "unknown" else cost.slots
        uses = [(cost.pipes, slots)]
        if cost.pipes == Pipe.DIVIDER:
            # An in-order core has a divider for each half, so a scalar takes as long as a vector.
            uses = [(cost.pipes, slots), (Pipe.V0, 1)] if core.window else [(cost.pipes, cost.slots), (V, size // 8)]
    sources = [source for source in instruction.sources if source != ZERO]
    results = [result for result in instruction.results if result != ZERO]
    vector_slots = sum(slots for pipes, slots in uses if pipes | V == V and kind not in _ROLES)
    return [
        _ROLES.get(kind, 0),
        has_address(word),
        size,
        latency,
        instruction.accumulator,
        late,
        len(sources),
        len(results),
        *(sources + [ZERO] * _SOURCES)[:_SOURCES],
        *(results + [ZERO] * _RESULTS)[:_RESULTS],
        *(int(field) for use in (uses + [(0, 0)] * _USES)[:_USES] for field in use),
        vector_slots,
        vector_slots > 1,  # an in-order core starts 128-bit arithmetic only from its first slot
        uses[0][1] // len(results) if kind == "load" and results and not core.window else 0,
        *_sum(instruction.value),
        *_sum(instruction.write_back),
    ]


def _sum(value: Sum | None) -> list[int]:
    return [value is not None, *(field & 0xFFFFFFFF for field in value or Sum())]


def _access(kind: str, size: int, vector: bool, core: CoreTable) -> tuple[int, int, list[Use]]:
    """The latency, the cycles by which the accumulator may be late, and the pipes."""
    if kind.endswith("prefetch"):
        return 1, 0, [(core.load_pipes, 1)]
    if kind == "atomic":
        return _ATOMIC, 0, [(core.load_pipes, _ATOMIC)]
    if kind == "store":
        slots = -(-size // core.store_bytes)
        # The data of a vector store passes through the vector pipes.
        passes = [(V, -(-size // (16 if core.window else 8)))] * vector
        return 1, 0 if core.window else slots - 1, [(core.store_pipes, slots), *passes]
    slots = -(-size // core.load_bytes)
    latency = core.load_latency[vector] + (slots - 1) // core.load_pipes.bit_count()
    uses: list[Use] = [(core.load_pipes, slots)]
    if core.window and kind == "lane load":  # a load, then a shuffle
        return latency + core.costs["simple"].latency, latency, [*uses, (V, slots)]
    if vector and (kind == "lane load" or size > core.free_load_bytes):
        uses.append((V, 1 if slots == 1 and kind == "load" else 2 * slots))
    return latency, latency - 1, uses
