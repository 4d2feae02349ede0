"""For a library that is built without `stream`: whether its chunks would differ from the whole sequence."""

from collections.abc import Iterator

from tvm import tirx

from tvm_rnn.compiler.passes import carrying
from tvm_rnn.compiler.passes.streams.chunking import Chunked, follow
from tvm_rnn.compiler.passes.streams.walk import WholeSequenceError
from tvm_rnn.model.control import Resume
from tvm_rnn.model.graph import Axes, Graph
from tvm_rnn.model.sizes import equals, variables
from tvm_rnn.model.tensor import Node, sources_of
from tvm_rnn.ops.base import Dim, is_one


def warning(graph: Graph) -> str:
    """Which axis is time is not known, so the likely ones are tried until a layer steps along one."""
    layers, across = carrying.layers(graph), ""
    shapes = {spec.name: spec.tensor.shape for spec in graph.inputs}

    def is_likely(time: Axes) -> bool:  # a free axis that lies too far in to be a batch
        return all(axis > 1 and variables(shapes[name][axis]) for name, axis in time.items())

    for time in sorted(_candidates(graph, with_fixed=bool(layers)), key=is_likely, reverse=True):
        found, remedy = follow(graph, time, lambda _: tirx.Var("units", "int64")), f"build with stream={time}"
        if not layers:
            if (node := _remembering(found)) and not found.failure:
                return f"there is nothing to carry, although {node.label.title} mixes frames: {remedy}"
        elif found.walk.over_time or any(
            found.walk.depends_on_length(_steps(node)) or _has_length(graph, time, node) for node in layers
        ):
            return _difference(found, layers, remedy) or across
        elif not found.failure and min(time.values()) > 0:  # the first axis is an ordinary batch
            for node in (node for node in layers if node.results[0] in found.walk.timed and not is_one(_steps(node))):
                across = across or f"{node.label.title} is carried wrongly, if its batch is time: {remedy}"
    return across


def _steps(node: Node) -> Dim:
    return node.sizes[0] if node.sizes else node.op.count  # type: ignore[attr-defined]


def _has_length(graph: Graph, time: Axes, node: Node) -> bool:
    return any(equals(spec.tensor.shape[time[spec.name]], _steps(node)) for spec in graph.inputs if spec.name in time)


def _candidates(graph: Graph, with_fixed: bool) -> Iterator[Axes]:
    shapes = {spec.name: spec.tensor.shape for spec in graph.inputs if not spec.optional}
    seen = []
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            if is_one(size) or not (with_fixed or variables(size)):
                continue
            shared = {other: [n for n, own in enumerate(its) if equals(own, size)] for other, its in shapes.items()}
            if (time := {other: axes[0] for other, axes in shared.items() if axes} | {name: axis}) not in seen:
                seen.append(time)
                yield time


def _remembering(found: Chunked) -> Node | None:
    """The first node that needs a state which no layer carries."""
    used = sources_of([x for x, _ in found.outputs.values()]) if not found.failure else None
    for node in found.block.nodes:
        is_extra = isinstance(node.op, Resume) and node.op.name.endswith(("history", "total", "position"))
        if is_extra and (node.results[0] in used if used else "history" in node.op.name):  # type: ignore[attr-defined]
            return node
    return None


def _difference(found: Chunked, layers: list[Node], remedy: str) -> str:
    differ = "chunks will differ from the whole sequence"
    if isinstance(found.failure, WholeSequenceError):
        return f"{differ}: {found.failure}. To have that refused, {remedy}"
    if node := _remembering(found):
        return f"{differ}, as {node.label.title} needs frames of earlier chunks: {remedy}"
    for node in (node for node in layers if node not in found.walk.over_time and not found.failure):
        return f"{differ}, as {node.label.title} does not run over time, but its state is carried: {remedy}"
    if (stride := found.walk.clock.stride) > 1:
        return f"{differ}, unless each is a multiple of {stride} frames: {remedy}"
    return ""
