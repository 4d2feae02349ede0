"""How a matrix lies in memory: in panels of columns, each one unbroken stream in the order that it is read."""

from typing import NamedTuple

import numpy as np

from tvm_rnn.ops.linear import Grid
from tvm_rnn.schedules.matmul.families import Family
from tvm_rnn.schedules.routine import ALIGNMENT, Index, ceil_div, round_up
from tvm_rnn.schedules.weights.formats import Format, block_size, pad
from tvm_rnn.schedules.weights.sparsity import Strips


class Panel(NamedTuple):
    """The columns' biases, then their weights step by step. Any scales come before each block, or before them all."""

    family: Family
    columns: int
    steps: int
    block: int  # steps in one pass of a tile's loop. The last block may be short.
    alignment: int = ALIGNMENT

    @property
    def blocks(self) -> int:
        return ceil_div(self.steps, self.block)

    @property
    def bias_bytes(self) -> int:
        return 4 * self.columns

    @property
    def scale_bytes(self) -> int:
        return 4 * self.columns * (self.family.row_scales or self.family.format.has_scales)

    @property
    def scaled_parts(self) -> int:
        return 1 if self.family.row_scales else self.blocks

    @property
    def step_bytes(self) -> int:
        return self.columns * self.family.weight_bytes

    @property
    def block_bytes(self) -> int:
        return self.scale_bytes * (not self.family.row_scales) + self.block * self.step_bytes

    @property
    def size(self) -> int:
        size = self.bias_bytes + self.scaled_parts * self.scale_bytes + self.steps * self.step_bytes
        return round_up(size, self.alignment)

    def starts(self, number: Index, column: Index) -> dict[str, Index]:
        """Where the parts of a panel start, from one of its columns on, by the names that tiles have for them."""
        start, each = number * self.size, self.step_bytes // self.columns
        return {
            "bias": start + 4 * column,
            "weight_scale": start + self.bias_bytes + 4 * column,
            "weight": start + self.bias_bytes + self.scale_bytes + each * column,
        }

    def pack(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """[panels, size] bytes, from [columns of all panels, inputs] weights."""
        family, panels = self.family, len(weight) // self.columns

        def by_panel(array: np.ndarray, blocks: int) -> np.ndarray:
            """[columns of all panels, blocks * n, words] as [panels, blocks, n, columns * words]."""
            moved = np.moveaxis(array.reshape(panels, self.columns, blocks, -1, array.shape[-1]), 1, -2).copy()
            return moved.reshape(*moved.shape[:3], -1)

        values, scales = family.format.stored(weight)
        values = pad(values, 1, self.blocks * self.block * family.values_per_step).copy()
        steps = by_panel(family.words(values), self.blocks)
        if family.row_scales > 1:
            scales = np.hstack([scales, scales * values.sum(axis=1, keepdims=True, dtype=np.float32)])  # type: ignore[list-item]
        parts = [] if scales is None else [by_panel(scales[..., None], self.scaled_parts)]
        parts.append(family.packing(steps) if family.packing else steps)
        blocks = np.concatenate([part.reshape(panels, self.scaled_parts, -1).view(np.uint8) for part in parts], axis=2)
        stream = np.hstack([bias.reshape(panels, -1).view(np.uint8), blocks.reshape(panels, -1)])
        return pad(stream[:, : self.size], 1, self.size)


class MatrixFormat(NamedTuple):
    """All that there is to know of a packed matrix, short of its values."""

    format: Format  # that its values are rounded to. The panel's may be wider.
    panel: Panel | Strips
    panels: int  # in one set
    sets: int  # of as many matrices, for the same code
    gates: int
    gate_width: int  # each gate's columns start on a whole vector
    grid: Grid | None  # whose integers it multiplies

    @property
    def nbytes(self) -> int:
        return self.sets * self.panels * self.panel.size

    def pack(self, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        stored = self.panel.family.format
        weight = weight if stored.precision == self.format.precision else self.format.rounded(weight)
        bias = np.zeros(len(weight), np.float32) if bias is None else bias
        if self.grid and self.grid.zero and self.grid.step:
            sums, weight = (
                stored.rounded(weight).sum(1, np.float64),
                pad(weight, 1, stored_depth(weight.shape[1], self.grid)),
            )
            bias = (bias - self.grid.zero * self.grid.step * sums).astype(np.float32)
        return self.panel.pack(self._columns(weight), self._columns(bias[:, None]))

    def _columns(self, array: np.ndarray) -> np.ndarray:
        by_gate = pad(array.reshape(self.sets * self.gates, -1, array.shape[1]), 1, self.gate_width)
        by_set = pad(by_gate.reshape(self.sets, -1, array.shape[1]), 1, self.panels * self.panel.columns)
        return by_set.reshape(-1, array.shape[1])


def stored_depth(inputs: int, grid: Grid | None) -> int:
    """A grid's zero is not taken off its integers. A fixed one goes into the bias, and the padding holds it too."""
    return inputs if not grid or grid.zero == 0 else round_up(inputs, block_size(inputs))
