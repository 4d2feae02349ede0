"""Where buffers lie in the workspace."""

import random
from itertools import combinations

import pytest
from tvm import tirx

from tvm_rnn.compiler import workspace
from tvm_rnn.compiler.program import Buffer
from tvm_rnn.model.sizes import simplified, substituted

STEPS, BATCH = tirx.Var("steps", "int64"), tirx.Var("batch", "int64")


def random_uses(rng, factors):
    """Like a network's: each statement makes a buffer, may take scratch, and mostly reads what is recent."""
    made, uses = [], []
    for _ in range(rng.randrange(5, 60)):
        reads = [made[-min(int(rng.paretovariate(0.8)), len(made))] for _ in range(rng.randrange(1, 3)) if made]
        made.append(Buffer(simplified(rng.choice(factors) * int(2 ** rng.uniform(2, 14)))))
        uses.append([*reads, made[-1], *[Buffer(rng.randrange(3000))] * (rng.random() < 0.3)])
    return uses


def evaluated(lay_out, uses, dims):
    """The bytes of each buffer, those that are live at each statement, and the whole size. As `place` has them."""
    sizes = {buffer: buffer.bytes for used in uses for buffer in used}
    plan, levels = lay_out(uses, sizes), []

    def at(offset):
        return offset.bytes + (0 if offset.level is None else levels[offset.level])

    for ends in plan.levels:
        frees = [0 if size is None else substituted(size.key, dims) for _, size in ends]
        levels.append(max(at(end.offset) + max(free, 0) for end, free in zip(ends, frees, strict=True)))
    ranges = {b: range(at(plan.offsets[b]), at(plan.offsets[b]) + substituted(n, dims)) for b, n in sizes.items()}
    times = {buffer: [time for time, used in enumerate(uses) if buffer in used] for buffer in sizes}
    live = [[b for b in sizes if times[b][0] <= time <= times[b][-1]] for time in range(len(uses))]
    return ranges, live, at(plan.size)


@pytest.mark.parametrize("lay_out", [workspace.packed, workspace.in_slots])
def test_live_buffers_never_overlap_at_any_sizes(lay_out):
    for rng in map(random.Random, range(20)):
        uses = random_uses(rng, [1, 1, STEPS, BATCH, STEPS * BATCH, STEPS - 2])
        ranges, live, size = evaluated(lay_out, uses, {dim: rng.choice([0, 1, 3, 5000]) for dim in (STEPS, BATCH)})
        assert all(own.start >= 0 and own.stop <= size for own in ranges.values())
        for a, b in {(ranges[a], ranges[b]) for together in live for a, b in combinations(together, 2)}:
            assert max(a.start, b.start) >= min(a.stop, b.stop)


@pytest.mark.parametrize(("factor", "dims"), [(1, {}), (STEPS, {STEPS: 20})], ids=["fixed", "free"])
def test_a_packed_workspace_is_near_the_most_that_is_live(factor, dims):
    ratios = []
    for rng in map(random.Random, range(20)):
        ranges, live, size = evaluated(workspace.packed, random_uses(rng, [factor]), dims)
        ratios.append(size / max(sum(len(ranges[buffer]) for buffer in together) for together in live))
    assert max(ratios) < 1.03


def test_fixed_sizes_have_constant_offsets():
    uses = random_uses(random.Random(0), [1, STEPS])
    plan = workspace.packed(uses, {buffer: buffer.bytes for used in uses for buffer in used})
    assert {offset.level for buffer, offset in plan.offsets.items() if isinstance(buffer.bytes, int)} == {None}
    assert plan.size.level is not None
