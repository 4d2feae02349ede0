"""What the passes share."""

from collections import Counter
from collections.abc import Callable, Sequence

from tvm_rnn.model.graph import Graph
from tvm_rnn.model.tensor import Block, Node, Tensor

# Builds what is to replace a node's results, or gives None to keep the node.
Rule = Callable[[Node], Tensor | Sequence[Tensor] | None]


def rewrite(graph: Graph, rule: Rule) -> None:
    """Offers each node to the rule in turn, with the operands that earlier ones have become."""
    replaced: dict[Tensor, Tensor] = {}

    def visit(block: Block) -> None:
        nodes, block.nodes = block.nodes, []
        for node in nodes:
            node.operands = [replaced.get(tensor, tensor) for tensor in node.operands]
            for inner in node.blocks:
                visit(inner)
            with graph.inside(block), graph.labelled(*node.label):
                results = rule(node)
            if results is None:
                block.nodes.append(node)
            else:
                replaced.update(zip(node.results, [results] if isinstance(results, Tensor) else results, strict=True))
        block.results = [replaced.get(tensor, tensor) for tensor in block.results]

    visit(graph.main)
    graph.outputs = {name: replaced.get(tensor, tensor) for name, tensor in graph.outputs.items()}


def count_uses(graph: Graph) -> Counter[Tensor]:
    return Counter([*(tensor for node in graph.main.nodes for tensor in node.reads()), *graph.outputs.values()])


def again(graph: Graph, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    """The same node on other operands of the same shapes."""
    return graph.emit(node.op, operands, [result.port for result in node.results], node.sizes, node.blocks)
