"""The recurrent core: cells driven over a batch of sequences."""

from dataclasses import dataclass

from tvm_rnn.ops.cells import Cell


@dataclass(frozen=True, eq=False)
class Recurrent:
    """One layer, with a cell for each direction.

    Inputs, all but the first optional:
        x        `input_axes`, then the input width
        h0, c0   [directions, batch, width]
        lengths  [batch]: each row's steps. Its later outputs are zero, and its later inputs are not read.
        offsets  [batch + 1]: x is [rows, width], and sequence b is its rows offsets[b] to offsets[b + 1]
        keep     one number per row of x, which scales the state before that step

    Outputs:
        h_n, c_n  like h0 and c0
        h, and any other vector that the cell defines, at every step: `output_axes`, then its width

    Axes are letters: t for time, b for batch and d for direction. `offsets` replaces t and b by rows.
    """

    cells: tuple[Cell, ...]
    backwards: tuple[bool, ...] = (False,)
    input_axes: str = "tb"
    output_axes: str = "tbd"


DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
