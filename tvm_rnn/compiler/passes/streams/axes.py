"""The axes along which a node treats each position alone, so that it gives the same for a chunk as for the whole."""

from collections.abc import Hashable, Iterable, Sequence

from tvm_rnn.model.control import Start
from tvm_rnn.model.sizes import equals, product
from tvm_rnn.model.tensor import Node, Tensor
from tvm_rnn.ops.base import Dim
from tvm_rnn.ops.elementwise import Map
from tvm_rnn.ops.fourier import Fourier
from tvm_rnn.ops.indices import Checked
from tvm_rnn.ops.linear import Linear, Lookup
from tvm_rnn.ops.movement import Broadcast, Concat, Gather, Pad, Paste, Slice, Transpose
from tvm_rnn.ops.recurrent import Recurrent
from tvm_rnn.ops.reductions import MatMul, Reduce
from tvm_rnn.ops.serial import Ranking, RunningSum
from tvm_rnn.ops.windows import Convolve, Frames, Pool, Window

Labels = Sequence[Hashable]  # of a tensor's axes, as in an einsum. None is for one whose positions are mixed.
STEPS = "t"  # a recurrent layer's


def _all_but(rank: int, mixed: Iterable[int]) -> Labels:
    mixed = set(mixed)
    return [None if axis in mixed else axis for axis in range(rank)]


def _is_trivial(window: Window) -> bool:
    return window[:2] == (1, 1) and equals(window.before, 0) and equals(window.after, 0)


def labels(node: Node) -> list[Labels]:
    """For each operand, and then each result."""
    tensors, op = [*node.operands, *node.results], node.op
    rank, unmixed = tensors[0].ndim, [[None] * x.ndim for x in tensors]

    def of_first(mixed: Iterable[int], further: int = 0) -> list[Labels]:
        own = _all_but(rank, mixed)
        return [own, *unmixed[1:-1], [*own, *[None] * further]]

    match op:
        case Map() | Broadcast() | Start() | Checked() if op != Checked("offsets"):
            return [range(-x.ndim, 0) for x in tensors]
        case Transpose():
            return [range(rank), op.order]
        case Slice() | RunningSum():
            return of_first([op.axis])
        case Frames():
            return of_first([op.axis], 1)
        case Concat():
            return [_all_but(rank, [op.axis])] * len(tensors)
        case Paste():
            cut = (
                axis
                for x in node.operands
                for axis in range(rank)
                if not equals(x.shape[axis], tensors[-1].shape[axis])
            )
            return [_all_but(rank, cut)] * len(tensors)
        case Pad():
            return of_first(axis for axis, amounts in enumerate(op.amounts) if not equals(sum(amounts), 0))
        case Reduce():
            return of_first(op.axes)
        case Pool():
            return of_first(axis for axis, window in enumerate(op.windows) if not _is_trivial(window))
        case Convolve():
            return of_first([*(axis for axis, w in enumerate(op.windows, 1) if not _is_trivial(w)), rank - 1])
        case Linear() | Ranking():
            return of_first([rank - 1])
        case Lookup():
            return of_first([], 1)
        case Fourier():
            return of_first([rank - 2, rank - 1], 1)
        case MatMul():
            a, b, y = (range(-x.ndim, -2) for x in tensors)
            return [[*a, "row", None], [*b, None, "column"], [*y, "row", "column"]]
        case Gather():
            ids = [[("ids", axis) for axis in range(-x.ndim, 0)] for x in node.operands[1:]]
            own = _all_but(rank, range(op.axis, op.axis + len(ids)))
            return [own, *ids, [*own[: op.axis], *max(ids, key=len), *own[op.axis + len(ids) :]]]
        case Recurrent() if "offsets" not in op.controls:
            states = [[None, "b", None]] * len(op.states)
            controls = [["b"] if name == "lengths" else op.input_axes for name in op.controls]
            sequences = [[*(None if axis == "d" else axis for axis in op.output_axes), None]] * len(op.sequences)
            return [[*op.input_axes, None], *states, *controls, *states, *sequences]
    return list(unmixed)


def sizes(node: Node, x: Tensor) -> list[Dim]:
    """An operator's, when its first operand becomes `x`."""
    shape = x.shape
    match op := node.op:
        case Lookup() | Checked():
            return [product(shape), *node.sizes[1:]]
        case Linear() | Ranking():
            return [product(shape[:-1]), *node.sizes[1:]]
        case Fourier():
            return [product(shape[:-2]), *node.sizes[1:]]
        case RunningSum():
            return [product(shape[: op.axis]), shape[op.axis], product(shape[op.axis + 1 :])]
        case Recurrent():
            return [shape[op.input_axes.index(axis)] for axis in "tb"]
    return list(node.sizes)
