"""ONNX's sequences, with which scripted PyTorch takes a tensor apart and collects its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tvm_rnn.frontends.onnx.node import OnnxNode
from tvm_rnn.model import indexing, shaping
from tvm_rnn.model.refusals import UnsupportedError
from tvm_rnn.model.sizes import equals, is_fixed
from tvm_rnn.model.tensor import Tensor
from tvm_rnn.ops.base import Dim


@dataclass(frozen=True)
class TensorSequence:
    stacks: tuple[Tensor, ...] = ()  # each holds any number of its tensors, along a new first axis
    is_tail: bool = False  # within a loop that carries it, only what this pass has appended
    front: tuple[Tensor, ...] = ()  # there, the stacks that this pass has put at the start

    dtype = "sequence"

    def extended(self, stack: Tensor) -> "TensorSequence":
        return replace(self, stacks=(*self.stacks, stack))

    def preceded(self, stack: Tensor) -> "TensorSequence":
        if self.is_tail:
            return replace(self, front=(stack, *self.front))
        return replace(self, stacks=(stack, *self.stacks))

    def whole(self) -> tuple[Tensor, ...]:
        if self.is_tail:
            raise UnsupportedError(
                "that reads back from a list which its loop fills, and not from a variable of its own"
            )
        return self.stacks

    def length(self) -> Dim:
        return sum(stack.shape[0] for stack in self.whole())

    def added(self, at_start: bool) -> list[Tensor]:
        stacks = self.front if at_start else self.stacks
        counts = [stack.shape[0] for stack in stacks]
        if not self.is_tail or not is_fixed(counts):
            raise UnsupportedError("that does more to a carried sequence than add to its ends")
        return [shaping.select(stack, 0, n) for stack, count in zip(stacks, counts, strict=True) for n in range(count)]


def _of(tensors: list[Tensor]) -> TensorSequence:
    return TensorSequence(tuple(shaping.unsqueeze(x, [0]) for x in tensors))


def _at(node: OnnxNode) -> Tensor:
    stacks, position = node[0].whole(), shaping.reshape(node[1], [])
    if position.array is not None and all(equals(stack.shape[0], 1) for stack in stacks):  # their shapes may differ
        return shaping.squeeze(stacks[int(indexing.checked(position, "wrapped", len(stacks)).sizes()[0])], [0])
    return indexing.take(shaping.concat(stacks), position)


def _insert(node: OnnxNode) -> TensorSequence:
    stack, position = shaping.unsqueeze(node[1], [0]), node.sizes(2, "position")
    if position and equals(position[0], 0):
        return node[0].preceded(stack)
    if position and not equals(position[0], node[0].length()):
        raise UnsupportedError("elsewhere than at the start or the end")
    return node[0].extended(stack)


def _concat(node: OnnxNode) -> Tensor:
    stacks = node[0].whole()
    if node.get("new_axis"):
        return shaping.move_axis(shaping.concat(stacks), 0, node.attributes["axis"])
    axis = shaping.axis_in(stacks[0].ndim - 1, node.attributes["axis"])
    return shaping.concat(
        [shaping.flatten(shaping.move_axis(stack, 0, axis), axis, axis + 2) for stack in stacks], axis
    )


def _split(node: OnnxNode) -> TensorSequence:
    x, axis = node[0], shaping.axis_in(node[0].ndim, node.get("axis", 0))
    if node[1] and node[1].ndim:
        return _of(shaping.split(x, axis, node.sizes(1, "split")))
    (length,) = node.numbers(1, "split") or [1]
    count = x.shape[axis] // length
    rest = x.shape[axis] % length if isinstance(count, int) else 0
    even, last = shaping.split(x, axis, [count * length, rest])
    stack = shaping.move_axis(shaping.reshape(even, [*x.shape[:axis], count, length, *x.shape[axis + 1 :]]), axis, 0)
    stack = stack if length > 1 or node.get("keepdims", 1) else shaping.squeeze(stack, [axis + 1])
    return TensorSequence((stack, *(_of([last]).stacks if rest else ())))


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": _at,
    "SequenceConstruct": lambda node: _of(node.tensors),
    "SequenceEmpty": lambda node: TensorSequence(),
    "SequenceInsert": _insert,
    "SequenceLength": lambda node: node.graph.constant(node[0].length(), "int64"),
    "SplitToSequence": _split,
}
