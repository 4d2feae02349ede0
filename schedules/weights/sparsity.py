"""Finds the blocks of a pruned matrix that are not all zeros, and packs only those."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tvm_rnn.schedules.matmul.families import Family
from tvm_rnn.schedules.routine import ALIGNMENT, ceil_div, round_up
from tvm_rnn.schedules.weights.formats import BLOCK, Format, pad

GROUP = 4  # the fewest inputs that are multiplied together: those of one block, or one from each of four blocks
_DENSEST, _DENSEST_FILTER = 0.85, 0.4  # the shares of blocks above which skipping the rest cannot pay
_PASS_BYTES = 256  # of weights, enough to repay the loop around them
_WASTE = 1.06  # the most that filling out each strip's last pass may add


class Block(NamedTuple):
    outputs: int
    inputs: int

    def __str__(self) -> str:
        return f"{self.outputs}x{self.inputs}"

    def kept(self, nonzero: np.ndarray) -> np.ndarray:
        """Whether each block of a matrix holds anything."""
        for axis, size in enumerate(self):
            nonzero = pad(nonzero, axis, round_up(nonzero.shape[axis], size))
        strips = nonzero.reshape(-1, self.outputs, nonzero.shape[1]).max(axis=1)
        return np.asarray(strips.reshape(len(strips), -1, self.inputs).max(axis=2))


# Larger blocks are made of these. A convolution's taps lie apart here, so its blocks may arrive one input wide.
BLOCKS = tuple(Block(outputs, inputs) for inputs in (GROUP, 1) for outputs in (16, 8, 4))


def with_zeros(format: Format, weight: np.ndarray) -> Format:
    """Notes where the weights are, if enough blocks have none. Winograd's transforms would fill those in again."""
    if not isinstance(weight, np.ndarray):  # other values may take their place
        return format
    nonzero = weight != 0
    if not weight.size or BLOCKS[-1].kept(nonzero).mean() > (_DENSEST_FILTER if format.has_even_taps else _DENSEST):
        return format
    return replace(format, nonzero=nonzero, has_even_taps=False)


def group_size(family: Family) -> int:
    return max(GROUP, family.values_per_step)


def _groups(nonzero: np.ndarray, block: Block, family: Family) -> list[np.ndarray]:
    """For each strip, its blocks' positions as [groups, blocks in a group], with -1 where a group is not full."""
    kept, each = block.kept(nonzero), group_size(family) // block.inputs
    if family.has_blocks:  # a group has one scale, so it must lie within the inputs that share one
        kept = pad(kept, 1, round_up(kept.shape[1], BLOCK // block.inputs))
    runs = kept.reshape(len(kept), -1, BLOCK // block.inputs if family.has_blocks else kept.shape[1])
    fillers = np.arange(each) < -runs.sum(axis=2, keepdims=True) % each
    positions = np.arange(kept.shape[1]).reshape(runs.shape[1:])
    positions = np.hstack([positions, np.full((len(positions), each), -1)])
    return [positions[taken].reshape(-1, each) for taken in np.concatenate([runs, fillers], axis=2)]


class Strips(NamedTuple):
    """A matrix as strips of columns, each one block wide. It takes the place of a single `Panel`.

    A strip is as many passes as its blocks need. Their number and their positions are data, like the weights.
    """

    family: Family
    block: Block
    columns: int
    depth: int
    unroll: int  # groups in a pass
    passes: int  # that there is room for
    tasks: int

    @classmethod
    def holding(cls, nonzero: np.ndarray, block: Block, family: Family, tasks: int) -> "Strips":
        """The least that holds each of some matrices, which come as [sets, columns, depth]."""
        counts = np.array([[len(strip) for strip in _groups(matrix, block, family)] for matrix in nonzero])
        strips = cls(family, block, round_up(nonzero.shape[1], block.outputs), nonzero.shape[2], 1, 0, tasks)
        longer = (n for n in (4, 2) if n * strips.pass_bytes <= _PASS_BYTES)
        unroll = next((n for n in longer if np.sum(round_up(counts, n)) <= _WASTE * counts.sum()), 1)
        return strips._replace(unroll=unroll, passes=int(np.sum(ceil_div(counts, unroll), axis=1).max()))

    @property
    def number(self) -> int:
        return self.columns // self.block.outputs

    @property
    def scales(self) -> int:
        """Of each column."""
        return self.family.row_scales or ceil_div(self.depth, BLOCK) * self.family.format.has_scales

    @property
    def position_type(self) -> str:
        return np.min_scalar_type((self.depth - 1) // self.block.inputs).name

    @property
    def pass_positions(self) -> int:
        return self.unroll * group_size(self.family) // self.block.inputs

    @property
    def pass_bytes(self) -> int:
        """Of weights."""
        weights = self.unroll * self.block.outputs * group_size(self.family)
        return weights * np.dtype(self.family.format.dtype).itemsize

    @property
    def head_bytes(self) -> int:
        """A strip's biases, and then its scales."""
        return 4 * self.block.outputs * (1 + self.scales)

    @property
    def starts(self) -> dict[str, int]:
        """Of its parts, in bytes. `firsts` has each strip's first pass and `shares` each task's first strip."""
        sizes = {
            "weight": self.passes * self.pass_bytes,
            "head": self.number * self.head_bytes,
            "firsts": 4 * (self.number + 1),
            "shares": 4 * (self.tasks + 1),
            "positions": self.passes * self.pass_positions * np.dtype(self.position_type).itemsize,
            "end": 0,
        }
        return dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))

    @property
    def size(self) -> int:
        return round_up(self.starts["end"], ALIGNMENT)

    def pack(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """[sets, size] bytes, from [columns of all sets, inputs] weights."""
        sets = len(weight) // self.columns
        return np.stack(list(map(self._pack, np.split(weight, sets), np.split(bias, sets))))

    def _pack(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        family, (height, width) = self.family, self.block
        values, scales = family.format.stored(weight)
        if scales is not None and family.row_scales > 1:
            scales = np.hstack([scales, scales * values.sum(axis=1, keepdims=True, dtype=np.float32)])
        head = bias if scales is None else np.hstack([bias, scales])

        strips = [
            np.pad(groups, [(0, -len(groups) % self.unroll), (0, 0)], constant_values=-1)
            for groups in _groups(weight != 0, self.block, family)
        ]
        counts, positions = [len(groups) for groups in strips], np.concatenate(strips)
        firsts = np.cumsum([0, *counts]) // self.unroll
        assert firsts[-1] <= self.passes, "these weights have more blocks than their format"
        work = firsts + np.arange(len(firsts))  # gates may differ in density
        shares = np.searchsorted(work, work[-1] * np.arange(self.tasks + 1) // self.tasks)

        # The position -1 finds the zeros that are added here.
        blocks = pad(values, 1, round_up(values.shape[1], width) + width).reshape(self.number, height, -1, width)
        taken = blocks[np.repeat(np.arange(self.number), counts)[:, None], :, positions]
        steps = family.words(np.ascontiguousarray(taken.swapaxes(1, 2)).reshape(len(taken), height, group_size(family)))
        steps = np.ascontiguousarray(steps.swapaxes(1, 2))
        parts = {
            "weight": family.packing(steps) if family.packing else steps,
            "head": head.reshape(self.number, height, -1).swapaxes(1, 2),
            "firsts": firsts.astype(np.int32),
            "shares": shares.astype(np.int32),
            "positions": positions.clip(0).astype(self.position_type),
        }
        packed = np.zeros(self.size, np.uint8)
        for name, part in parts.items():
            packed[self.starts[name] :][: part.nbytes] = np.frombuffer(part.tobytes(), np.uint8)
        return packed
