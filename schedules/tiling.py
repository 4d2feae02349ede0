"""Chooses the register tiles of a matrix product."""

from typing import NamedTuple

from tvm_rnn.schedules.routine import ceil_div
from tvm_rnn.schedules.settings import Machine, Settings


class Tiling(NamedTuple):
    rows: int  # the tallest tile
    vectors: int  # the width of a panel: the columns that are stored together
    sums: int  # registers for sums. A tile of fewer rows fills them by taking several panels at once.
    unroll: int = 1

    def heights(self, rows: int | None) -> list[int]:
        """The tiles that cover `rows` rows, or any number of them, tallest first."""
        if rows is None:
            return sorted({self.rows, min(self.rows, 2), 1}, reverse=True)
        height = ceil_div(rows, ceil_div(rows, self.rows))
        return [height, rows % height] if rows % height else [height]

    def span(self, height: int, panels: int) -> int:
        most = max(1, self.sums // (height * self.vectors))
        return ceil_div(panels, ceil_div(panels, most))


def choose_tiling(name: str, settings: Settings, vectors: int, depth: int, rows: int | None, usual: int) -> Tiling:
    """For a matrix `vectors` wide. `rows` is the number of rows if it is known, and `usual` a guess otherwise."""
    heights, choices = (1,) if rows == 1 else range(2, 9), settings.choices
    shapes = {
        f"{h}x{w}": Tiling(h, w, h * w)
        for h in heights
        for w in range(1, min(vectors, 16) + 1)
        if _fits(settings, h, w)
    }

    def cost(shape: str) -> float:
        many = _cost(settings, shapes[shape], vectors, rows, max(usual, 8)) / max(usual, 8)
        return many if usual > 1 or rows else many + 4 * _cost(settings, shapes[shape], vectors, None, 1)

    ranked = sorted(shapes, key=cost)
    tiling = shapes[choices.pick(f"{name}.tile", ranked[0], ranked)]
    if rows == 1:  # some prefetchers do better on several streams of weights than on one
        sums = tiling.sums * choices.pick(f"{name}.streams", 1, (1, 2, 4))
        tiling = tiling._replace(sums=min(sums, max(other.sums for other in shapes.values())))
    if settings.precision == "int8":  # one block of words is unrolled instead
        return tiling
    unroll = choices.pick(
        f"{name}.unroll", 4 if settings.machine.neon or settings.precision == "fp16" else 2, (1, 2, 4, 8)
    )
    return tiling._replace(unroll=min(unroll, depth))


def vectors_per_load(machine: Machine, precision: str, rows: int, vectors: int, panels: int) -> int:
    """How many vectors of weights one load brings, in a tile of `panels` panels that are each `vectors` wide."""
    if machine.neon and precision == "fp16":  # fcvtl and fcvtl2 widen the two halves of a register
        return 1 if vectors % 2 else 2
    # A load of four needs four neighbouring registers, so it suits only tiles that leave many of them free.
    narrow = vectors * panels == 4
    roomy = rows == 1 and narrow if precision == "int8" else rows == 1 or narrow
    return 4 if machine.neon and not machine.in_order and roomy and vectors % 4 == 0 else 1


def _fits(settings: Settings, rows: int, vectors: int) -> bool:
    sums, quantized = rows * vectors, settings.precision == "int8"
    if settings.machine.neon:  # a register holds four steps of a row, and each multiplication takes one lane of it
        needed = (sums + rows) * (2 if quantized else 1) + min(vectors, 4)
    else:  # float sums of int8 blocks are touched so seldom that half of them may spill
        needed = (sums * 3 // 2 + 1 if quantized else sums) + min(rows, vectors) + 1
    return needed <= settings.machine.registers


def _cost(settings: Settings, tiling: Tiling, vectors: int, known_rows: int | None, rows: int) -> float:
    """A rough count of issue slots for one step of the depth: multiplications or their latency, loads, and the loop."""
    # Two FMA pipes with a latency of four cycles need eight independent sums. Integer sums come round sooner.
    in_flight = 4 if settings.precision == "int8" else 8
    panels, rows, total = ceil_div(vectors, tiling.vectors), known_rows or rows, 0.0
    for height in tiling.heights(known_rows):
        span = tiling.span(height, panels)
        for taken, times in (span, panels // span), (panels % span, panels % span > 0):
            width = taken * tiling.vectors
            loads = width / vectors_per_load(settings.machine, settings.precision, height, tiling.vectors, taken) ** 0.4
            total += rows // height * times * (max(height * width, in_flight) + (loads + height / 2) / 2 + 0.25)
        rows %= height
    return total
