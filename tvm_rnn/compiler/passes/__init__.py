"""Rewrites of a graph, each with one job, in the order that they run."""

from tvm_rnn.compiler.passes import carrying, convolutions, epilogues, layout, pasting, products, tidying
from tvm_rnn.compiler.passes.loops import lifting
from tvm_rnn.model.graph import Graph

_PASSES = (
    tidying.fold_constants,
    tidying.share_repeats,
    lifting.dismantle_loops,
    carrying.carry_layers,
    convolutions.untranspose,
    convolutions.to_layers,
    products.to_layers,
    layout.sink_transposes,
    tidying.share_repeats,
    epilogues.absorb,
    pasting.expand_pads,
    pasting.expand_concats,
)


def optimize(graph: Graph) -> None:
    tidying.prune(graph)
    for step in _PASSES:
        step(graph)
        tidying.prune(graph)
