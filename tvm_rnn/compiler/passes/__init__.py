"""Rewrites of a graph, each with one job, in the order that they run."""

from collections.abc import Callable, Sequence
from functools import partial

from tvm_rnn.compiler.passes import (
    carrying,
    compacting,
    convolutions,
    epilogues,
    histories,
    integers,
    layout,
    migrating,
    narrow,
    pasting,
    products,
    tidying,
)
from tvm_rnn.compiler.passes.loops import lifting, logarithms, sinking, splitting
from tvm_rnn.compiler.passes.streams import causal, chunking
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.tensor import Requirement
from tvm_rnn.ops.base import Dim
from tvm_rnn.ops.narrow import NarrowRun

_SIMPLIFYING = (
    integers.to_reals,
    tidying.fold_constants,
    compacting.select_directly,
    tidying.share_repeats,
    logarithms.to_loops,
    lifting.dismantle_loops,
)
# These come after a stream has taken its states from the loops as they were written.
_LOOPING = (
    tidying.unstack,
    splitting.split_loops,
    sinking.sink_consumers,
    sinking.sink_producers,
    sinking.inline_single_passes,
)
_OPTIMIZING = (
    convolutions.to_layers,
    products.to_layers,
    integers.find_grids,
    layout.sink_transposes,
    sinking.sink_producers,
    tidying.share_repeats,
)


def simplify(graph: Graph, for_old_key: bool = False) -> None:
    """After this, what each node does with time is plain to see."""
    _run(graph, *_SIMPLIFYING, migrating.untranspose if for_old_key else convolutions.untranspose, causal.expose)


def optimize(
    graph: Graph,
    streams: bool,
    takes_time: Callable[[NarrowRun, Dim], bool],
    any_chunk: bool = False,
    conditions: Sequence[Requirement] = (),
    is_small: bool = False,
) -> None:
    gather_runs = partial(narrow.gather_runs, takes_time=takes_time, is_small=is_small)
    make_stream = partial(chunking.make_stream, any_chunk=any_chunk, conditions=conditions)
    states, histories_kept = (make_stream, carrying.carry_layers), (gather_runs, histories.keep_in_rings)
    _run(graph, *states * streams, compacting.expand_masks, *_LOOPING, *histories_kept * streams, *_OPTIMIZING)
    _run(graph, partial(epilogues.absorb, is_small=is_small), pasting.expand_pads, pasting.expand_concats)


def _run(graph: Graph, *steps: Callable[[Graph], None]) -> None:
    tidying.prune(graph)
    for step in steps:
        step(graph)
        tidying.prune(graph)
