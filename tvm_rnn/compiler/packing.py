"""The program that makes a swappable library's constants from a flat array of weights."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tvm_rnn.compiler import kernels, memory
from tvm_rnn.compiler.lowering import lower
from tvm_rnn.compiler.options import Options
from tvm_rnn.compiler.passes import pasting
from tvm_rnn.compiler.program import Program
from tvm_rnn.model import shaping
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.repeating import Repeated
from tvm_rnn.model.tensor import Tensor
from tvm_rnn.ops.base import Port
from tvm_rnn.ops.deferred import Copied, Deferred, Pool, Source
from tvm_rnn.ops.elementwise import Map
from tvm_rnn.ops.gathering import gathering
from tvm_rnn.ops.movement import Paste


class Packing(NamedTuple):
    """Its one input is the weights. Its outputs are the parts of the block, and then a flag for each message."""

    program: Program
    kernels: kernels.Scheduled
    placement: memory.Placement
    parameters: int  # how many it takes
    starts: Sequence[int]  # of the parts
    messages: Sequence[str]


def packing_of(pool: Pool, placement: memory.Placement, options: Options) -> Packing:
    """Its own constants join those of the placement. It has one variant, for the plainest processor."""
    _require_pinned(pool)
    graph, parts = _Graph(pool), placement.swapped
    verdicts: list[Any] = [pool.held(True), *pool.checks.values()]
    outputs: list[Any] = [*parts.values(), np.stack(verdicts)[1:]]
    with graph.labelled("pack"):
        graph.outputs = {str(number): graph.tensor(x) for number, x in enumerate(outputs)}
    pasting.expand_pads(graph)
    pasting.expand_concats(graph)
    program, plainest = lower(graph), [options.target, *options.fallbacks][-1]
    (scheduled,) = kernels.schedule(program, replace(options, target=plainest, fallbacks=(), keep_fp32=[]), ())
    own = memory.plan(program, [scheduled.invocations], (), plainest.machine.is_small, placement.data)
    return Packing(program, scheduled, own, pool.flat.size, list(parts), [message for _, message in pool.checks])


def _require_pinned(pool: Pool) -> None:
    if not (places := np.flatnonzero(pool.is_pinned)).size:
        return
    bits = pool.flat.view(np.int32)[places]
    are_same = bits == pool.own(bits)
    for name, own in pool.ranges.items():
        if (is_own := (own.start <= places) & (places < own.stop)).any():
            verdict = are_same[is_own].all()
            pool.checks[verdict.key, f"{name!r} is a part of the code, so it must keep its value: build again"] = (
                verdict
            )


class _Graph(Graph):
    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool, self._tensors = pool, dict[Hashable, Tensor]()
        self._sources = {pool.sources[0].start: self.input("values", pool.flat.shape)}

    def tensor(self, x: Deferred) -> Tensor:
        for source in self._pool.steps_to(x, self._sources):
            self._compute(source)
        return self._tensor(x)

    def _tensor(self, x: Deferred) -> Tensor:
        if x.key not in self._tensors:
            self._tensors[x.key] = self._made(x)
        return self._tensors[x.key]

    def _made(self, x: Deferred) -> Tensor:
        sources, size = self._pool.sources_of(x), x.dtype.itemsize
        if not any(source.start in self._sources for source in sources):
            return self.constant(self._pool.own(x))
        if len(sources) == 1 and sources[0].dtype == x.dtype and (np.diff(x.places.ravel()) == size).all():
            whole, first = self._source(sources[0]), (int(x.places.flat[0]) - sources[0].start) // size
            return shaping.reshape(shaping.window(shaping.flatten(whole), 0, first, x.size), x.shape)
        op, table, sources = gathering(x)
        operands = [self.constant(table), *map(self._source, sources)]
        return self.emit(op, operands, [Port(x.shape, x.dtype.name)], [x.nbytes])[0]

    def _compute(self, source: Source) -> None:
        assert source.op
        operands = list(map(self._tensor, source.operands))
        match source.op:
            case Copied():
                result = operands[0]
            case Repeated():
                result = source.op.as_loop(*operands)
            case Map(function="add" | "subtract"):
                result = self.apply(source.op, list(map(self._rounded, operands)), source.shape, source.dtype.name)
            case _:
                result = self.apply(source.op, operands, source.shape, source.dtype.name)
        self._sources[source.start] = result

    def _rounded(self, x: Tensor) -> Tensor:
        """Storing a product keeps it from being fused with a sum, so the bits are those of the library's own set."""
        is_product = x.node and x.node.op == Map("multiply")
        return self.apply(Paste(((0,) * x.ndim,)), [x], x.shape) if is_product else x

    def _source(self, source: Source) -> Tensor:
        return self._sources.get(source.start) or self.constant(self._pool.own(self._pool.whole(source)))
