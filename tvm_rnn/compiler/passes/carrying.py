"""Makes every layer's vectors the states of a stream, in a model that has no states of its own."""

from collections.abc import Iterator

from tvm_rnn.compiler.passes.rewriting import again, rewrite
from tvm_rnn.model import control
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.tensor import Block, Node, Tensor


def _outside_loops(block: Block) -> Iterator[Node]:
    """A layer within a loop runs many times in one call, so it has no one state to carry."""
    for node in block.nodes:
        yield node
        if not isinstance(node.op, control.Loop):
            yield from (inner for arm in node.blocks for inner in _outside_loops(arm))


def _has_states(graph: Graph) -> bool:
    return any(isinstance(node.op, control.Resume) for node in graph.main.all_nodes())


def obstacles(graph: Graph) -> list[str]:
    """The layers that keep the model from streaming."""
    layers = [] if _has_states(graph) else _outside_loops(graph.main)
    return [node.label.name for node in layers if node.op.backwards_in_time]


def carry_layers(graph: Graph) -> None:
    if _has_states(graph) or obstacles(graph):
        return
    layers = {node for node in _outside_loops(graph.main) if node.op.states}
    names = {(node, state): f"{node.label.name}.{state.name}" for node in layers for state in node.op.states}
    starts = {node.operands[state.operand].made_by(control.Start): name for (node, state), name in names.items()}

    def rule(node: Node) -> Tensor | list[Tensor] | None:
        if node in starts:
            return control.resume(starts[node], node.operands[0])
        if node not in layers:
            return None
        operands = list(node.operands)
        for state in (state for state in node.op.states if not operands[state.operand].made_by(control.Resume)):
            operands[state.operand] = control.resume(names[node, state], operands[state.operand])
        results = again(graph, node, operands)
        for state in node.op.states:
            control.commit(operands[state.operand], results[state.result])
        return results

    rewrite(graph, rule)
