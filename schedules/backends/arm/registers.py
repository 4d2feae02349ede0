"""Reads straight-line TIR as NEON instructions: values in registers, and loads that fill whole ones."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad

from tvm_rnn.schedules.lowering import Location, between_loops, elements, is_zero, nodes_in, substitute

REGISTER = 16  # bytes


@dataclass(eq=False)
class VectorOp:
    """A carried one is none at all, but a register that earlier code left."""

    kind: Literal["carried", "load", "store", "prefetch", "arithmetic", "fused", "division"]
    code: Expr | tirx.Stmt
    sources: list["VectorOp"] = field(default_factory=list)
    accumulator: "VectorOp | None" = None  # the source whose register it overwrites
    address: Location | None = None

    def __post_init__(self) -> None:
        self.result = None if isinstance(self.code, tirx.Stmt) else tirx.Var("value", self.code.ty)

    def statement(self) -> tirx.Stmt:
        return self.code if self.result is None else tirx.Bind(self.result, self.code)


class Reading(NamedTuple):
    """How a core prefers to get its operands. Parameters go by name."""

    load_bytes: Mapping[str, int]
    copied: Collection[str]  # those that it loads once and then copies, where several sums start from one value
    widened: Callable[[Expr], Expr | None]  # the instructions for a conversion, if LLVM's are not the best


def rewritten(
    function: tirx.PrimFunc, write: Callable[[list[VectorOp]], list[tirx.Stmt]], reading: Reading
) -> tirx.PrimFunc:
    """Replaces the statements between loops with what `write` makes of their instructions.

    The function's own buffers stand for registers. Neighbouring loads become one, as fmla and sdot can take an operand
    from a lane: of a whole register, or of the `load_bytes` of that parameter.
    """
    local = {allocation.buffer for allocation in nodes_in(function.body, tirx.AllocBuffer)}

    def rewrite(statements: list[tirx.Stmt]) -> list[tirx.Stmt]:
        run = _Stretch(statements, local, reading)
        return [*run.declarations, *_unbound([*write(run.instructions), *run.written.values()])]

    return function.with_body(between_loops(function.body, rewrite))


def _unbound(statements: list[tirx.Stmt]) -> list[tirx.Stmt]:
    """With a buffer for each bound value. TVM's analyses follow bindings, in time that doubles with their depth."""
    bound = (statement.var for statement in statements if isinstance(statement, tirx.Bind))
    buffers = {value: tirx.decl_buffer((1,), value.ty.dtype, "value", layout=None) for value in bound}
    stores = [tirx.BufferStore(buffers[s.var], s.value, [0]) if isinstance(s, tirx.Bind) else s for s in statements]
    loads = {value: tirx.BufferLoad(buffer, [0]) for value, buffer in buffers.items()}
    return [*map(tirx.AllocBuffer, buffers.values()), *(substitute(store, loads) for store in stores)]


def _lanes(values: list[Expr], first: int, count: int) -> Expr:
    whole = len(values) == 1 and count == values[0].ty.dtype.lanes
    return values[0] if whole else tirx.Shuffle(values, list(range(first, first + count)))


def _plan_loads(
    statements: Iterable[tirx.Stmt], local: set[tirx.Var], load_bytes: Mapping[str, int]
) -> dict[tuple[tirx.Var, int], range]:
    """For each element of memory, the elements of the load that brings it. No byte is read that was not before.

    Within a run, all accesses to one buffer differ only by constants.
    """
    read: dict[tirx.Var, set[int]] = defaultdict(set)
    for load in nodes_in(statements, TensorLoad):
        if load.source not in local:
            address, count = elements(load.source, load.indices[0])
            read[load.source].update(range(address.offset, address.offset + count))
    loads: dict[tuple[tirx.Var, int], range] = {}
    for buffer, offsets in read.items():
        for start in sorted(offsets):
            if (buffer, start) not in loads:
                count = load_bytes.get(buffer.name, REGISTER) // np.dtype(str(buffer.dtype)).itemsize
                while not offsets.issuperset(range(start, start + count)):
                    count //= 2
                loads |= {(buffer, start + lane): range(start, start + count) for lane in range(count)}
    return loads


class _Stretch:
    """Statements with no loop among them, in which no parameter is read where it has been written."""

    def __init__(self, statements: list[tirx.Stmt], local: set[tirx.Var], reading: Reading) -> None:
        self.declarations: list[tirx.Stmt] = []
        self.instructions: list[VectorOp] = []
        self.written: dict[tuple[tirx.Var, int], tirx.Stmt] = {}  # leaves the registers for the code that follows
        self._local, self._reading, self._loads = local, reading, _plan_loads(statements, local, reading.load_bytes)
        self._held: dict[tuple[tirx.Var, int], tuple[Expr, int]] = {}  # the value and lane of a local element
        self._known: dict[tvm_ffi.StructuralKey, Expr] = {}
        self._makers: dict[tirx.Var, VectorOp] = {}
        for statement in statements:
            if isinstance(statement, tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind):
                self.declarations.append(statement)
            elif isinstance(statement, tirx.BufferStore):
                self._store(statement)
            elif isinstance(statement, tirx.Evaluate):
                self.instructions.append(VectorOp("prefetch", statement))
            else:
                raise TypeError(f"cannot read a {type(statement).__name__} as instructions")

    def _store(self, store: tirx.BufferStore) -> None:
        if store.buffer not in self._local:
            value = self._operand(store.value)
            code = tirx.BufferStore(store.buffer, value, store.indices)
            self.instructions.append(VectorOp("store", code, self._sources(value)))
            return
        value = store.value if is_zero(store.value) else self._own_register(store.value)
        address, _ = elements(store.buffer, store.indices[0])
        self._hold(address, value)
        self.written[store.buffer, address.offset] = tirx.BufferStore(store.buffer, value, store.indices)

    def _hold(self, address: Location, value: Expr) -> None:
        self._held |= {(address.buffer, address.offset + lane): (value, lane) for lane in range(value.ty.dtype.lanes)}

    def _own_register(self, node: Expr) -> Expr:
        """A value that may be overwritten. Loading it again spares the vector pipes a copy."""
        is_memory = isinstance(node, TensorLoad) and node.source not in self._local
        if is_memory and node.source.name in self._reading.copied:
            return self._append("arithmetic", self._loaded(node))
        value = self._loaded(node, afresh=True) if is_memory else self._operand(node)
        return value if isinstance(value, tirx.Var) else self._append("arithmetic", value)

    def _operand(self, node: Expr) -> Expr:
        """The node in terms of earlier instructions. Choosing lanes and reinterpreting are left for LLVM to fold."""
        if isinstance(node, TensorLoad):
            return self._carried(node) if node.source in self._local else self._loaded(node)
        if isinstance(node, tirx.IntImm | tirx.FloatImm | tirx.Var | tirx.Ramp) or not hasattr(node.ty, "dtype"):
            return node
        is_reinterpreted = isinstance(node, Call) and node.op.name == "tirx.reinterpret"
        if is_reinterpreted or isinstance(node, tirx.Broadcast | tirx.Shuffle) or "bool" in str(node.ty.dtype):
            return self._operation(node)
        if isinstance(node, tirx.Add):  # one instruction with the multiplication that it adds
            term, total = (node.a, node.b) if isinstance(node.a, tirx.Mul) else (node.b, node.a)
            if isinstance(total, TensorLoad) and total.source in self._local and is_zero(self._carried(total)):
                return self._append("arithmetic", self._operation(term))
            if isinstance(term, tirx.Mul | Call):
                operation, total = self._operation(term), self._own_register(total)
                return self._append("fused", tirx.Add(total, operation), total)
        operation = self._operation(node)
        if isinstance(node, tirx.Cast) and (steps := self._reading.widened(operation)) is not None:
            return self._operand(steps)
        if isinstance(node, Call) and len(node.args) == 4:  # a name and three operands: sdot adds to the first
            return self._append("fused", operation, operation.args[1])
        return self._shared("division" if isinstance(node, tirx.Div) else "arithmetic", operation)

    def _operation(self, node: Expr) -> Expr:
        if isinstance(node, Call):
            return Call(node.op, [self._operand(argument) for argument in node.args], ret_ty=node.ty)
        if isinstance(node, tirx.Broadcast):
            return tirx.Broadcast(self._operand(node.value), node.lanes)
        if isinstance(node, tirx.Shuffle):
            return tirx.Shuffle([self._operand(vector) for vector in node.vectors], node.indices)
        if isinstance(node, tirx.Cast):
            return tirx.Cast(node.ty.dtype, self._operand(node.value))
        fields = ("condition", "true_value", "false_value") if isinstance(node, tirx.Select) else ("a", "b")
        return type(node)(*(self._operand(getattr(node, name)) for name in fields if hasattr(node, name)))

    def _carried(self, load: TensorLoad) -> Expr:
        address, count = elements(load.source, load.indices[0])
        if (load.source, address.offset) not in self._held:
            self._hold(address, self._append("carried", load))
        value, lane = self._held[load.source, address.offset]
        return value if value.ty == load.ty else _lanes([value], lane, count)

    def _loaded(self, load: TensorLoad, afresh: bool = False) -> Expr:
        address, count = elements(load.source, load.indices[0])
        parts = list(dict.fromkeys(self._loads[load.source, address.offset + lane] for lane in range(count)))
        values = []
        for part in parts:
            start = address.base + part.start
            position = tirx.Ramp(start, tirx.const(1, start.ty.dtype), len(part)) if len(part) > 1 else start
            code = tirx.BufferLoad(load.source, [position])
            values.append(self._append("load", code) if afresh else self._shared("load", code))
            self._makers[values[-1]].address = address._replace(offset=part.start)
        return _lanes(values, address.offset - parts[0].start, count)

    def _shared(self, kind: str, code: Expr) -> Expr:
        key = tvm_ffi.StructuralKey(code)
        if key not in self._known:
            self._known[key] = self._append(kind, code)
        return self._known[key]

    def _append(self, kind: str, code: Expr, total: Expr | None = None) -> Expr:
        accumulator = self._makers.get(total) if isinstance(total, tirx.Var) else None
        instruction = VectorOp(kind, code, self._sources(code), accumulator)  # type: ignore[arg-type]
        self.instructions.append(instruction)
        self._makers[instruction.result] = instruction
        return instruction.result

    def _sources(self, code: Expr) -> list[VectorOp]:
        return [self._makers[value] for value in dict.fromkeys(nodes_in(code, tirx.Var)) if value in self._makers]
