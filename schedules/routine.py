"""Writes the loops around scheduled tensor expressions, as TIR functions that call them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, GlobalVar, PointerType, PrimType

from tvm_rnn.ops.parameters import Parameters, Weights
from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.expansion import expand

Index: TypeAlias = int | Expr
ALIGNMENT = 64  # a cache line
SMALL_ALIGNMENT = 16  # a vector, which is enough where memory is scarce


def ceil_div(size: Index, part: Index) -> Index:
    return (size + part - 1) // part


def round_up(size: Index, multiple: int) -> Index:
    return ceil_div(size, multiple) * multiple


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def stored_type(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def index(value: Index) -> Expr:
    return tirx.const(int(value), "int64") if isinstance(value, int) else value.astype("int64")


def folded(value: Index) -> Index:
    """A Python integer if the value is known while building."""
    return int(value) if isinstance(value, tirx.IntImm) else value


def smaller(a: Index, b: Index) -> Index:
    return folded(tirx.min(index(a), index(b)))


def larger(a: Index, b: Index) -> Index:
    return folded(tirx.max(index(a), index(b)))


def select(condition: bool | Expr, yes: Index, no: Index) -> Index:
    if isinstance(folded(condition), int):
        return yes if folded(condition) else no
    return tirx.Select(condition, index(yes), index(no))


def negated(condition: bool | Expr) -> bool | Expr:
    return not folded(condition) if isinstance(folded(condition), int) else tirx.Not(condition)


class Functions:
    """The functions of one library. Equal functions are compiled once."""

    def __init__(self) -> None:
        self.by_name: dict[GlobalVar, tirx.PrimFunc] = {}
        self.tasks: dict[str, None] = {}  # the names of those that threads run
        self._names: dict[tvm_ffi.StructuralKey, GlobalVar] = {}

    def add(self, name: str, function: tirx.PrimFunc, exported: bool = False) -> GlobalVar:
        key = tvm_ffi.StructuralKey([function, exported])
        if key not in self._names:
            symbol = self._names[key] = GlobalVar(f"{name}_{len(self._names)}")
            self.by_name[symbol] = function.with_attr("global_symbol", symbol.name_hint) if exported else function
        return self._names[key]


class Packed(NamedTuple):
    """Bytes that the compiler will make from the values of some parameters."""

    nbytes: int
    pack: Callable[..., np.ndarray]
    parameters: Sequence[Weights | None]


class Arena:
    """Gives out aligned ranges of one block of bytes: a kernel's scratch, or its constants."""

    def __init__(self, alignment: int = ALIGNMENT) -> None:
        self.size, self._alignment = 0, alignment
        self.constants: list[tuple[int, np.ndarray | Packed]] = []

    @classmethod
    def on(cls, machine: Machine) -> "Arena":
        return cls(SMALL_ALIGNMENT if machine.is_small else ALIGNMENT)

    def reserve(self, size: int) -> int:
        start, self.size = self.size, self.size + round_up(size, self._alignment)
        return start

    def store(self, contents: np.ndarray | Packed) -> int:
        self.constants.append((self.reserve(contents.nbytes), contents))
        return self.constants[-1][0]

    def include(self, other: "Arena") -> int:
        start = self.reserve(other.size)
        self.constants += [(start + offset, contents) for offset, contents in other.constants]
        return start

    def filled(self, values: Parameters) -> Any:
        """An array of bytes, which is `Deferred` if any of its weights are."""
        parts, end = [], 0
        for offset, contents in self.constants:
            array = contents.pack(*map(values.get, contents.parameters)) if isinstance(contents, Packed) else contents
            assert array.nbytes == contents.nbytes
            parts += [np.zeros(offset - end, np.uint8), array.ravel().view(np.uint8)]
            end = offset + contents.nbytes
        return np.concatenate([*parts, np.zeros(self.size - end, np.uint8)])


class Signature(NamedTuple):
    """What one call of an operator passes to its kernel."""

    outputs: Sequence[str]  # those that are wanted
    integers: Sequence[Index]  # Python integers where they are known while building


@dataclass
class Kernel:
    """A function of (inputs, outputs, constants, scratch, integers, context) that the library's entry calls."""

    function: tirx.PrimFunc
    constants: Arena = field(default_factory=Arena)
    scratch: Index = 0  # bytes


@dataclass(frozen=True)
class Pointer:
    """An address with C's arithmetic and indexing."""

    routine: "Routine"
    base: Expr
    dtype: str
    offset: Index = 0  # bytes

    def __add__(self, elements: Index) -> "Pointer":
        return replace(self, offset=self.offset + elements * np.dtype(self.dtype).itemsize)

    def view(self, dtype: str) -> "Pointer":
        return replace(self, dtype=dtype)

    @property
    def address(self) -> Expr:
        return tirx.handle_add_byte_offset(self.base, index(self.offset))

    def _element(self, position: Index) -> tirx.Var:
        buffer = tirx.decl_buffer((1,), self.dtype, "element", layout=None)
        address = tirx.reinterpret(buffer.data.ty, (self + position).address)
        self.routine.emit(tirx.DeclBuffer(buffer, data=address))
        return buffer

    def load(self, position: Index) -> Expr:
        """Reads where the expression is used, in the pointer's own type."""
        return tirx.BufferLoad(self._element(position), [0])

    def vector(self, lanes: int) -> Expr:
        """Like `load`, for the next few elements."""
        return tirx.BufferLoad(self._element(0), [_first(lanes)])

    def store(self, vector: Expr) -> None:
        self.routine.emit(tirx.BufferStore(self._element(0), vector, [_first(vector.ty.dtype.lanes)]))

    def __getitem__(self, position: Index) -> Expr:
        """Reads an integer now."""
        return self.routine.let(self.load(position))

    def __setitem__(self, position: Index, value: Index) -> None:
        value = index(value) if self.dtype == "int64" else value
        self.routine.emit(tirx.BufferStore(self._element(position), value, [0]))


def _first(lanes: int) -> Expr:
    return tirx.Ramp(index(0), index(1), lanes) if lanes > 1 else index(0)


class Register(NamedTuple):
    """A value of any type that may change."""

    routine: "Routine"
    buffer: tirx.Var

    @property
    def value(self) -> Expr:
        return tirx.BufferLoad(self.buffer, [0])

    def set(self, value: Expr) -> None:
        self.routine.emit(tirx.BufferStore(self.buffer, value, [0]))


class Routine:
    """A function under construction. Parameters are declared in order, and each method appends statements."""

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self._parameters: list[tirx.Var] = []
        self._blocks: list[list[tirx.Stmt]] = [[]]
        self._threads: Index = 0

    def pointer(self, dtype: str = "float32") -> Pointer:
        self._parameters.append(tirx.Var("pointer", PointerType(PrimType("uint8"))))
        return Pointer(self, self._parameters[-1], dtype)

    def integer(self, known: Index | None = None) -> Index:
        """An int64 parameter, which gives way to its value if that is known now."""
        self._parameters.append(tirx.Var("integer", "int64"))
        return folded(known) if isinstance(folded(known), int) else self._parameters[-1]

    def context(self) -> tuple[Index, Index]:
        """A kernel's last parameters: a handle to the caller's threads or else 0, and a turn of 0 or 1.

        The turn alternates from call to call.
        """
        self._threads = self.integer()
        return self._threads, self.integer()

    def finish(self, machine: Machine | None = None) -> tirx.PrimFunc:
        """A function that does arithmetic on real numbers needs its `machine`."""
        # No count here is negative, so the machine's own division will do.
        divisions = (tirx.FloorDiv, lambda e: tirx.Div(e.a, e.b)), (tirx.FloorMod, lambda e: tirx.Mod(e.a, e.b))
        body = tvm_ffi.structural_map(self._close(), list(divisions))
        body = expand(body, machine) if machine else body
        body = tvm_ffi.structural_map(body, (tirx.For, self._shared_out))
        return tirx.PrimFunc(self._parameters, body, ret_type=PrimType("int32"))

    def emit(self, statement: tirx.Stmt) -> None:
        self._blocks[-1].append(statement)

    def let(self, value: Index) -> Index:
        if isinstance(folded(value), int):
            return folded(value)
        if isinstance(index(value), tirx.Var):
            return index(value)
        name = tirx.Var("value", index(value).ty)
        self.emit(tirx.Bind(name, index(value)))
        return name

    def variable(self, value: Index, length: int = 1) -> Pointer:
        """An int64 on the stack, read and written as `variable[0]`, or an array that starts with one."""
        buffer = tirx.decl_buffer((length,), "int64", "variable", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        variable = Pointer(self, buffer.data, "int64")
        variable[0] = value
        return variable

    def register(self, value: Expr) -> Register:
        register = Register(self, tirx.decl_buffer((1,), value.ty.dtype, "register", layout=None))
        self.emit(tirx.AllocBuffer(register.buffer))
        register.set(value)
        return register

    def keep(self, value: Expr) -> Expr:
        """Computes it now, and only once."""
        return self.register(value).value

    def either(self, condition: Expr, yes: Pointer, no: Pointer) -> Pointer:
        chosen = tirx.Var("chosen", yes.address.ty)
        address = tirx.Select(condition, *(tirx.reinterpret("uint64", pointer.address) for pointer in (yes, no)))
        self.emit(tirx.Bind(chosen, tirx.reinterpret(chosen.ty, address)))
        return Pointer(self, chosen, yes.dtype)

    @contextmanager
    def vectors(self, width: int, most: int) -> Iterator[tuple[Index, int]]:
        """The start and lanes of each. The last overlaps the one before, so no width needs a tail."""
        lanes = min(width, most)
        with self.loop(ceil_div(width, lanes)) as number:
            yield self.let(smaller(number * lanes, width - lanes) if width % lanes else number * lanes), lanes

    @contextmanager
    def loop(self, count: Index, kind: tirx.ForKind = tirx.ForKind.SERIAL) -> Iterator[Index]:
        count, position = self.let(count), tirx.Var("i", "int64")
        once = isinstance(count, int) and count == 1
        self._blocks.append([])
        yield 0 if once else position
        body = self._close()
        if not isinstance(count, int) or count > 0:
            self.emit(body if once else tirx.For(position, index(0), index(count), kind, body))

    @contextmanager
    def when(self, condition: bool | Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body, condition = self._close(), folded(condition)
        if not isinstance(condition, int):
            self.emit(tirx.IfThenElse(condition, body, None))
        elif condition:
            self.emit(body)

    def call(self, name: str, function: tirx.PrimFunc, *arguments: Pointer | Index) -> None:
        values = [
            tirx.reinterpret(parameter.ty, value.address) if isinstance(value, Pointer) else index(value)
            for parameter, value in zip(function.params, arguments, strict=True)
        ]
        self.emit(tirx.Evaluate(tvm.ir.Call(self.functions.add(name, function), values, ret_ty=function.ret_type)))

    def copy(self, target: Pointer, source: Pointer, count: Index) -> None:
        self._fill("llvm.memcpy", target, source.address, count)

    def clear(self, target: Pointer, count: Index) -> None:
        with self.when(count > 0):
            self._fill("llvm.memset", target, tirx.const(0, "int8"), count)

    def tasks(self, count: int, is_worth_threads: bool | Expr, task: Callable[[Index], None]) -> None:
        """Runs `count` independent tasks, on the caller's threads if that is worth it, or else one after another."""
        is_ruled_out = count == 1 or (isinstance(folded(is_worth_threads), int) and not folded(is_worth_threads))
        threaded = not is_ruled_out and tirx.all(tirx.NE(index(self._threads), index(0)), is_worth_threads)
        with self.when(threaded), self.loop(count, tirx.ForKind.PARALLEL) as number:
            task(number)
        with self.when(negated(threaded)), self.loop(count) as number:
            task(number)

    def _shared_out(self, loop: tirx.For) -> tirx.Stmt:
        """Moves a parallel loop's body to a function of its own, which the library's entry gives to the threads.

        The variables that it needs reach it in an array.
        """
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        needed = tirx.analysis.undefined_vars(loop.body, [loop.loop_var])
        caller, task = Routine(self.functions), Routine(self.functions)
        sent, received = caller.variable(0, len(needed)), task.pointer("int64")
        task.emit(tirx.Bind(loop.loop_var, task.integer()))
        for position, variable in enumerate(needed):
            if isinstance(variable.ty, PointerType):
                sent[position] = tirx.reinterpret("uint64", variable)
                value = tirx.reinterpret(variable.ty, received[position].astype("uint64"))
            else:
                sent[position], value = variable, received[position].astype(variable.ty.dtype)
            task.emit(tirx.Bind(variable, value))
        task.emit(loop.body)
        name = self.functions.add("task", task.finish(), exported=True).name_hint
        self.functions.tasks[name] = None
        share = tirx.call_extern("void", f"__share_{name}", self._threads, loop.extent, sent.address)
        caller.emit(tirx.Evaluate(share))
        return caller._close()

    def _fill(self, intrinsic: str, target: Pointer, source: Expr, count: Index) -> None:
        """Unlike the C library's functions, these take a size of 64 bits on any processor."""
        size, is_volatile = index(count * np.dtype(target.dtype).itemsize), tirx.const(False, "bool")
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", intrinsic, target.address, source, size, is_volatile)))

    def _close(self) -> tirx.Stmt:
        statements = self._blocks.pop() or [tirx.Evaluate(0)]
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
