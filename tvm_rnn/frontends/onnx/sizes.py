"""Makes sizes agree. What cannot be proved while building is assumed, and the library checks it on every call."""

from collections.abc import Sequence

import tvm_ffi
from tvm.ir import Expr

from tvm_rnn.frontends.common import required
from tvm_rnn.model.graph import Dim, Graph, shape_of, simplified, typical

_LONG = 4096  # a length at which no slice is cut short by the end of its axis


def assumed(graph: Graph, x: Expr, shape: Sequence[Dim]) -> Expr:
    """A reshape checks only the number of elements, so this changes one axis at a time."""
    found = shape_of(x)
    for axis, size in enumerate(shape):
        if not tvm_ffi.structural_equal(found[axis], size := simplified(size)):
            if isinstance(size, int) and isinstance(found[axis], int):
                raise ValueError(f"expected the shape {list(shape)}, found {shape_of(x)}")
            found[axis] = size
            x = graph.reshape(x, found)
    return x


def at_least(graph: Graph, x: Expr, axis: int, least: Dim) -> Expr:
    size = shape_of(x)[axis]
    return required(graph, x, f"expected at least {least} elements along axis {axis}, found {size}", size - least)


def common(sizes: Sequence[Dim]) -> Dim:
    """The plainest of several names for one size."""
    return min(sizes, key=lambda size: (not isinstance(size, int), len(str(size))))


def broadcast(shapes: Sequence[Sequence[Dim]]) -> list[list[Dim]]:
    """The shapes with one name for each axis. Exporters often give a batch or a length several."""
    results = [list(shape) for shape in shapes]
    for axis in range(-max(map(len, shapes)), 0):
        present = [shape for shape in results if len(shape) >= -axis]
        wide = [shape[axis] for shape in present if typical(shape[axis], _LONG) != 1]
        for shape in present:
            if wide:
                shape[axis] = 1 if typical(shape[axis], _LONG) == 1 else common(wide)
    return results
