"""Gathers a stream's narrow convolutions, and the arithmetic between them, into runs with time in the vector lanes."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tvm_rnn.compiler.passes import histories, tidying
from tvm_rnn.compiler.passes.histories import Past
from tvm_rnn.compiler.passes.rewriting import count_uses
from tvm_rnn.model import control, products, shaping
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.sizes import equals, text
from tvm_rnn.model.tensor import Block, Node, Tensor
from tvm_rnn.ops.base import Dim, is_one
from tvm_rnn.ops.elementwise import Map
from tvm_rnn.ops.linear import Linear
from tvm_rnn.ops.movement import Concat, Reshape, Slice, Transpose
from tvm_rnn.ops.narrow import (
    SMALL_BLOCKS,
    Apply,
    Blocks,
    Constant,
    Delayed,
    Filter,
    History,
    NarrowRun,
    Pick,
    Signal,
    Source,
    Sum,
)
from tvm_rnn.ops.parameters import Weights
from tvm_rnn.ops.reductions import MatMul
from tvm_rnn.ops.windows import Convolve

WIDEST = 32  # channels. Beyond that, a tile's values no longer fit in registers, and channels fill the lanes well.

# Those that become straight code, with no branch.
_FUNCTIONS = {"add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "abs", "sqrt"}
_FUNCTIONS |= {"less", "less_equal", "where", "tanh", "sigmoid", "exp", "expm1", "log", "log1p", "erf", "erfc"}
_CHANNELS_LAST = "btc"


@dataclass(eq=False)
class _Run:
    """Runs of one epoch do not depend on each other."""

    epoch: int
    batch: Dim
    frames: Dim
    nodes: list[Node] = field(default_factory=list)
    sources: dict[Signal, tuple[Tensor, str]] = field(default_factory=dict)  # with the letters of their axes
    pasts: dict[Signal, Past] = field(default_factory=dict)  # that each history stands for


class _Held(NamedTuple):
    """A tensor that a run computes."""

    run: _Run
    signal: Signal
    axes: str  # b for the batch, c for the channels, t for time, and 1 for any other, which has that size


def gather_runs(graph: Graph, takes_time: Callable[[NarrowRun, Dim], bool], is_small: bool) -> None:
    """`takes_time` decides for each run, given the frames of a chunk. A quantised file's layers keep to their grids."""
    if not graph.is_quantised and (pasts := histories.pasts(graph)):
        _Gathering(graph, pasts, SMALL_BLOCKS if is_small else Blocks()).finish(takes_time)


def _arranged(x: Tensor, axes: str, wanted: str, shape: list[Dim]) -> Tensor:
    """`x`, whose axes have these letters, with the `wanted` ones."""
    present = [letter for letter in axes if letter != "1" and letter in wanted]
    x = shaping.reshape(x, [size for size, letter in zip(x.shape, axes, strict=True) if letter in present])
    return shaping.reshape(
        shaping.transpose(x, [present.index(letter) for letter in wanted if letter in present]), shape
    )


class _Gathering:
    def __init__(self, graph: Graph, pasts: dict[Node, Past], blocks: Blocks) -> None:
        self.graph, self.pasts, self.blocks, self.uses = graph, pasts, blocks, count_uses(graph)
        self.held: dict[Tensor, _Held] = {}
        self.epochs: dict[Tensor | Node, int] = defaultdict(int)  # the first whose runs may read a tensor from memory
        self.runs: dict[tuple[int, str, str], _Run] = {}
        self.shared: set[Signal] = set()  # those with several users
        upkeep = {node for past in pasts.values() for node in past.upkeep}
        in_every_call = tidying.reached(graph, lambda n: [] if isinstance(n.op, control.Resume) else n.operands)
        for node in graph.main.nodes:
            self._visit(node, node in in_every_call and node not in upkeep)

    def _visit(self, node: Node, may_join: bool) -> None:
        epochs = (self.held[x].run.epoch if x in self.held else self.epochs[x] for x in node.operands)
        self.epoch, self.label = max(epochs, default=0), node.label.name
        if may_join and len(node.results) == 1 and (held := self._joined(node)):
            (result,) = node.results
            self.held[result], self.epochs[result] = held, held.run.epoch + 1
            self.shared.update([held.signal] * (self.uses[result] > 1))
            held.run.nodes.append(node)
            self.epochs[node] = held.run.epoch
        else:
            epoch = max((self.epochs[x] for x in node.reads()), default=0)
            self.epochs.update(dict.fromkeys([node, *node.results], epoch))

    def _joined(self, node: Node) -> _Held | None:
        op, (result,) = node.op, node.results
        if isinstance(op, Convolve):
            return self._convolved(node, op)
        if node in self.pasts:
            return self._history(self.pasts[node])
        own = [(x, held) for x in node.operands if (held := self.held.get(x)) and held.run.epoch == self.epoch]
        if not own:
            return None
        x, held = own[0]
        match op:
            case Slice() if isinstance(history := held.signal, History):
                return held._replace(signal=Delayed(history.channels, history, history.frames - op.start))
            case Transpose():
                return held._replace(axes="".join(held.axes[axis] for axis in op.order))
            case Reshape():
                return self._reshaped(x, result, held)
            case Slice() if held.axes[op.axis] == "c" and isinstance(op.start, int):
                count = result.shape[op.axis]
                parts = tuple((held.signal, op.start + n * op.step) for n in range(count))
                return held._replace(signal=Pick(count, parts))
            case Concat() if held.axes[op.axis] == "c":
                signals = [self._signal(part, held.run, held.axes) for part in node.operands]
                parts = tuple((s, n) for s in signals if s for n in range(s.channels))
                return held._replace(signal=Pick(len(parts), parts)) if all(signals) and len(parts) <= WIDEST else None
            case MatMul() if held.axes[-1] == "c" and (weight := _narrow_weight(node.operands[1], 2)) is not None:
                return held._replace(signal=Sum(weight.shape[1], (Filter(held.signal, self._named(weight[None])),)))
            case Linear() if held.axes[-1] == "c" and len(op.weight) <= WIDEST:
                term = Filter(held.signal, self._named(self.graph.parameters[op.weight].T[None]))
                return held._replace(signal=Sum(len(op.weight), (term,), op.bias))
            case Map() if op.function in _FUNCTIONS and x.ndim == result.ndim:
                return self._mapped(node, op.function, held)
        return None

    def _named(self, array: np.ndarray | None) -> Weights:
        assert array is not None
        return self.graph.parameters.named(array, self.label)

    def _run(self, batch: Dim, frames: Dim) -> _Run:
        return self.runs.setdefault((self.epoch, text(batch), text(frames)), _Run(self.epoch, batch, frames))

    def _signal(self, x: Tensor, run: _Run, axes: str) -> Signal | None:
        """Of a tensor that broadcasts against one with these axes."""
        axes = axes[len(axes) - x.ndim :]
        sizes = {"b": run.batch, "t": run.frames, "1": 1}
        channels = x.shape[axes.index("c")] if "c" in axes else 1
        fits = all(a == "c" or is_one(size) or equals(size, sizes[a]) for a, size in zip(axes, x.shape, strict=True))
        if not fits or not isinstance(channels, int) or not 0 < channels <= WIDEST:
            return None
        if (held := self.held.get(x)) and held.run is run:
            is_alike = all(a == b or is_one(size) for a, b, size in zip(axes, held.axes, x.shape, strict=True))
            is_alike &= "t" in axes and held.axes.index("t") == axes.index("t")
            return held.signal if is_alike and not isinstance(held.signal, History) else None
        if self.epochs[x] > run.epoch or x.dtype not in ("float32", "bool"):
            return None
        if x.weights is not None and x.weights.size == channels and x.dtype == "float32":
            return Constant(channels, self._named(x.weights.ravel()))
        source = next((signal for signal, given in run.sources.items() if given == (x, axes)), Source(channels))
        run.sources[source] = x, axes
        return source if x.dtype == "float32" else Apply(channels, "less", (0.0, source))

    def _history(self, past: Past) -> _Held | None:
        x, axes = past.chunk, {1: _CHANNELS_LAST, 2: "bct"}.get(past.axis)
        are_suited = all(isinstance(node.op, Slice) or (past.axis == 1 and _is_narrow(node)) for node in past.readers)
        if not axes or x.ndim != 3 or x.dtype != "float32" or not are_suited:
            return None
        if not (signal := self._signal(x, run := self._run(x.shape[0], past.length), axes)):
            return None
        run.pasts[history := History(signal.channels, signal, past.frames, self.blocks)] = past
        self.shared.add(signal)
        return _Held(run, history, axes)

    def _convolved(self, node: Node, op: Convolve) -> _Held | None:
        (x, weight), (result,) = node.operands, node.results
        if not _is_narrow(node):
            return None
        (window,), held = op.windows, self.held.get(x)
        if held and isinstance(held.signal, History):
            run, term = held.run, Filter(held.signal, self._named(weight.weights), held.signal.frames, window.dilation)
        elif window.taps == 1 and (signal := self._signal(x, run := self._run(*x.shape[:2]), _CHANNELS_LAST)):
            term = Filter(signal, self._named(weight.weights))
        else:
            return None
        return _Held(run, Sum(result.shape[-1], (term,)), _CHANNELS_LAST)

    def _reshaped(self, x: Tensor, result: Tensor, held: _Held) -> _Held | None:
        """Only axes of size 1 may come and go."""
        old = [(size, letter) for size, letter in zip(x.shape, held.axes, strict=True) if not is_one(size)]
        new = [size for size in result.shape if not is_one(size)]
        if len(old) != len(new) or not all(equals(a, b) for (a, _), b in zip(old, new, strict=True)):
            return None
        letters = iter(letter for _, letter in old)
        axes = "".join("1" if is_one(size) else next(letters) for size in result.shape)
        return held._replace(axes=axes) if "t" in axes else None

    def _mapped(self, node: Node, function: str, held: _Held) -> _Held | None:
        signals = [signal for x in node.operands if (signal := self._signal(x, held.run, held.axes))]
        if len(signals) < len(node.operands) or any(x.dtype == "bool" for x in node.operands[function == "where" :]):
            return None
        channels = max(signal.channels for signal in signals)
        if function == "add" and (total := self._summed(signals, channels)):
            return held._replace(signal=total)
        arguments = tuple(
            x.array.item() if x.array is not None and isinstance(s, Constant) and s.channels == 1 else s
            for x, s in zip(node.operands, signals, strict=True)
        )
        return held._replace(signal=_leaky(Apply(channels, function, arguments)))

    def _summed(self, signals: list[Signal], channels: int) -> Sum | None:
        """A sum that nothing else uses takes in what is added to it, and so keeps its registers."""
        own = [isinstance(s, Sum) and s not in self.shared and s.channels == channels for s in signals]
        if not any(own):
            return None
        total, other = signals if own[0] else signals[::-1]
        assert isinstance(total, Sum)
        values = self.graph.parameters
        if isinstance(other, Constant):
            other = Sum(channels, (), self._named(np.broadcast_to(values[other.values], channels)))
        elif not all(own):
            other = Sum(channels, (), None, (other,))
        assert isinstance(other, Sum)
        biases = [values[bias] for bias in (total.bias, other.bias) if bias is not None]
        bias = self._named(sum(biases[1:], biases[0])) if biases else None
        return Sum(channels, total.filters + other.filters, bias, total.addends + other.addends)

    def finish(self, takes_time: Callable[[NarrowRun, Dim], bool]) -> None:
        """Puts the nodes in the order of their epochs, with each run that pays in place of its own nodes."""
        graph, nodes = self.graph, self.graph.main.nodes
        last_refusal = max((self.epochs[node] for node in nodes if histories.may_refuse(node)), default=0)
        ops = {run: self._operator(run) for run in self.runs.values() if run.pasts and run.epoch >= last_refusal}
        ops = {run: (op, wanted) for run, (op, wanted) in ops.items() if op.filters and takes_time(op, run.frames)}
        gone = {node for run in ops for node in (*run.nodes, *_upkeep(run))}
        graph.main.nodes, results = [], dict[Tensor, Tensor]()
        for epoch in range(max(self.epochs.values()) + 1):
            own = [node for node in nodes if self.epochs[node] == epoch and node not in gone]
            for node in Block(nodes=own).all_nodes():
                node.operands = [results.get(x, x) for x in node.operands]
            for block in Block(nodes=own).blocks():
                block.results = [results.get(x, x) for x in block.results]
            graph.main.nodes += own
            for run in (run for run in ops if run.epoch == epoch):
                with graph.labelled(*next(iter(run.pasts.values())).state.label):
                    results |= self._emit(run, *ops[run], results)
        graph.outputs = {name: results.get(x, x) for name, x in graph.outputs.items()}

    def _operator(self, run: _Run) -> tuple[NarrowRun, dict[Tensor, Signal]]:
        """With the tensors that other nodes need of it."""
        inside = Counter(x for node in (*run.nodes, *_upkeep(run)) for x in node.operands)
        wanted = {x: self.held[x].signal for node in run.nodes for x in node.results if self.uses[x] > inside[x]}
        wanted |= {x: Apply(s.channels, "where", (s, 1.0, 0.0)) for x, s in wanted.items() if x.dtype == "bool"}
        layers = [node.label.name for node in run.nodes if isinstance(node.op, Convolve | MatMul | Linear)]
        return NarrowRun(list(dict.fromkeys(wanted.values())), self.blocks, layers), wanted

    def _emit(
        self, run: _Run, op: NarrowRun, signals: dict[Tensor, Signal], earlier: dict[Tensor, Tensor]
    ) -> dict[Tensor, Tensor]:
        graph, position = self.graph, control.frame_count(self.graph, self.graph.label.name)

        def planes(x: Tensor, axes: str, frames: Dim) -> Tensor:
            x = graph.cast(earlier.get(x, x), "float32")
            x = _arranged(x, axes, "bct", [x.shape[axes.index(a)] if a in axes else 1 for a in "bct"])
            return shaping.broadcast(x, [run.batch, 1, frames])

        def ring(history: History) -> Tensor:
            past, period = run.pasts[history], history.period
            (start,), initial = (
                past.state.operands,
                shaping.full(graph, [run.batch, history.channels, history.length], 0),
            )
            if not shaping.is_zero(start):
                start = planes(start, _CHANNELS_LAST if past.axis == 1 else "bct", past.frames)
                initial = shaping.pad_along(start, 2, period - past.frames, history.length - period)
            return control.resume(past.name, initial, True, control.Ring(position, 2, past.frames, period, past.axis))

        operands = [*(planes(*run.sources[x], run.frames) for x in op.sources), position, *map(ring, op.histories)]
        outputs = dict(zip(op.results, products.call(op, [run.frames, run.batch], operands).values(), strict=True))
        return {
            x: graph.cast(_arranged(outputs[signal], "bct", self.held[x].axes, x.shape), x.dtype)
            for x, signal in signals.items()
        }


def _upkeep(run: _Run) -> list[Node]:
    return [node for past in run.pasts.values() for node in past.upkeep]


def _narrow_weight(x: Tensor, rank: int) -> np.ndarray | None:
    is_suited = x.weights is not None and x.dtype == "float32" and x.ndim == rank and x.weights.size
    return x.weights if is_suited and max(x.shape[-2:]) <= WIDEST else None


def _is_narrow(node: Node) -> bool:
    if not isinstance(op := node.op, Convolve) or op.transposed or _narrow_weight(node.operands[1], 3) is None:
        return False
    (window,), channels = op.windows, node.operands[0].shape[-1]
    return window.stride == 1 and equals(window.before, 0) and equals(window.after, 0) and channels <= WIDEST


def _leaky(signal: Apply) -> Apply:
    """With a slope of at most 1, a leaky ReLU is the larger of two values, which saves an instruction."""
    match signal:
        case Apply(function="where", arguments=(Apply() as test, Apply() as scaled, x)):
            slope = scaled.arguments[-1]
            is_leaky = (test.function, *test.arguments, scaled.function, scaled.arguments[0]) == (
                "less",
                x,
                0,
                "multiply",
                x,
            )
            if is_leaky and isinstance(slope, float) and 0 < slope <= 1:
                return Apply(signal.channels, "leaky", (x, slope))
    return signal
