"""Chooses the register tiles of a matrix product."""

from typing import NamedTuple

from tvm_rnn.schedules.backends.machine import SECOND_CACHE, Machine
from tvm_rnn.schedules.matmul.families import Family
from tvm_rnn.schedules.routine import ceil_div, round_up
from tvm_rnn.schedules.settings import Settings

_WORTH_PREFETCHING = 4096  # weights. Fewer stay in the first cache.


class Shape(NamedTuple):
    """A product, as far as it is known while building."""

    vectors: int  # its width
    depth: int
    rows: int | None
    usual_rows: int  # a guess, where `rows` is not known


class Tiling(NamedTuple):
    rows: int  # the tallest tile
    vectors: int  # the width of a panel: the columns that are stored together
    sums: int  # registers for sums. A tile of fewer rows fills them by taking several panels at once.
    unroll: int = 1
    prefetch: int = 0

    def heights(self, rows: int | None) -> list[int]:
        """The tiles that cover `rows` rows, or any number of them, tallest first."""
        if rows is None:
            return sorted({self.rows, min(self.rows, 2), 1}, reverse=True)
        height = ceil_div(rows, ceil_div(rows, self.rows))
        return [height, rows % height] if rows % height else [height]

    def span(self, height: int, panels: int) -> int:
        most = max(1, self.sums // (height * self.vectors))
        return ceil_div(panels, ceil_div(panels, most))


def choose_tiling(name: str, settings: Settings, family: Family, shape: Shape) -> Tiling:
    machine, choices, single = settings.machine, settings.choices, shape.rows == 1
    tilings = {
        f"{rows}x{vectors}": Tiling(rows, vectors, rows * vectors)
        for rows in ((1,) if single else range(1 if machine.is_small else 2, 9))
        for vectors in range(family.columns, min(shape.vectors + family.columns - 1, 16) + 1, family.columns)
        if machine.tile_registers(family, rows, vectors) <= machine.registers
    }

    def cost(tile: str) -> float:
        rows = max(shape.usual_rows, 8)
        many = _cost(machine, family, tilings[tile], shape, shape.rows or rows) / rows
        may_be_one = shape.usual_rows == 1 and not shape.rows
        slots = many + 4 * _cost(machine, family, tilings[tile], shape, 1) if may_be_one else many
        padding = round_up(shape.vectors, tilings[tile].vectors) / shape.vectors
        return slots * padding**3 if machine.is_small else slots  # there a share of flash is worth three of time

    def suits(other: Machine, tile: str) -> bool:
        vectors, left = divmod(tilings[tile].vectors * machine.lanes, other.lanes)
        return not left and other.tile_registers(family, 1 if single else 2, vectors) <= other.registers

    shareable = [tile for tile in tilings if all(suits(other, tile) for other in settings.sharing_weights)]
    ranked = sorted(shareable or tilings, key=cost)
    tiling = tilings[choices.pick_layout(f"{name}.tile", ranked, lambda tile: tilings[tile].vectors * machine.lanes)]
    if single:  # some prefetchers do better on several streams of weights than on one
        sums = tiling.sums * choices.pick(f"{name}.streams", 1, (1, 2, 4))
        tiling = tiling._replace(sums=min(sums, max(other.sums for other in tilings.values())))
    if 4 * shape.vectors * shape.depth > _WORTH_PREFETCHING:
        usual = machine.usual_prefetch(family, _bytes(machine, family, shape), single)
        distance = choices.pick(f"{name}.prefetch", usual, (0, 256, 512, 1024, 2048, 4096))
        tiling = tiling._replace(prefetch=distance)
    if family.has_blocks:  # one block is unrolled instead
        return tiling
    unroll = choices.pick(f"{name}.unroll", machine.usual_unroll(family, single), (1, 2, 4, 8))
    return tiling._replace(unroll=min(unroll, shape.depth))


def _bytes(machine: Machine, family: Family, shape: Shape) -> int:
    return shape.vectors * machine.lanes * shape.depth * family.weight_bytes // family.values_per_step


def _cost(machine: Machine, family: Family, tiling: Tiling, shape: Shape, rows: int) -> float:
    """A rough count of issue slots for one step of the depth."""
    panels, total = ceil_div(shape.vectors, tiling.vectors), 0.0
    for height in tiling.heights(shape.rows):
        span = tiling.span(height, panels)
        for taken, times in (span, panels // span), (panels % span, panels % span > 0):
            pointers = (taken - 1) * machine.slots_per_panel
            step = _step_cost(machine, family, height, taken * tiling.vectors) + pointers
            total += rows // height * times * step
        rows %= height
    if shape.rows != 1 and _bytes(machine, family, shape) >= SECOND_CACHE // 2:
        # The first tile on a panel waits for memory, unless it is tall enough to have work meanwhile.
        height = tiling.heights(shape.rows)[0]
        busy = _step_cost(machine, family, height, tiling.vectors) / tiling.vectors
        total += shape.vectors * max(machine.slots_per_byte * 4 * family.weight_bytes - busy, 0)
    return total


def _step_cost(machine: Machine, family: Family, rows: int, vectors: int) -> float:
    """Multiplications or their latency, loads, and the loop."""
    each_sum, each_row, each_vector = family.cost
    arithmetic = round_up(rows, family.rows) * vectors * each_sum + rows * each_row + vectors * each_vector
    cost = machine.step_slots(family, arithmetic, vectors / family.columns, rows)
    needed = machine.tile_registers(family, rows, vectors) + machine.spare_registers(family)
    return cost * (1.3 if needed > machine.registers else 1)
