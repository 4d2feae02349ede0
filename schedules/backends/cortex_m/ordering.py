"""Writes a tile's loads as assembly, so that each stays beside its first use, at an offset from one pointer.

Left alone, LLVM loads further ahead than it has registers, and keeps a pointer for every few weights. Helium also runs
a load and a multiplication at once only if they alternate.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tvm_ffi
from tvm import DataType, tirx
from tvm.ir import Expr, TensorLoad

from tvm_rnn.schedules.backends.assembly import assembly
from tvm_rnn.schedules.lowering import between_loops, elements

_REGISTERS = {"float32x4": "w", "float16x8": "w", "int32": "r"}  # that hold Helium's sums


class Load(NamedTuple):
    """Its outputs, and then a pointer and an offset, are the operands of its text."""

    text: str
    outputs: str
    reach: range  # the offsets that it can encode, in bytes
    pointer: str = "r"  # the registers that it can take one from


# By the types in memory and in the registers. Where there are several, they take turns.
Loads = Mapping[tuple[str, str], Sequence[Load]]


def ordered(function: tirx.PrimFunc, names: Sequence[str], loads: Loads) -> tirx.PrimFunc:
    """For the buffers with these `names`, which the function only reads. A statement loads from them in that order."""
    return function.with_body(between_loops(function.body, lambda run: _Stretch(run, names, loads).statements))


class _Stretch:
    """Statements with no loop among them."""

    def __init__(self, statements: list[tirx.Stmt], names: Sequence[str], loads: Loads) -> None:
        self.statements: list[tirx.Stmt] = []
        self._names = names
        self._loads = {types: itertools.cycle(turns) for types, turns in loads.items()}
        self._loaded: dict[tvm_ffi.StructuralKey, Expr] = {}
        self._pointers: dict[tirx.Var, list[int]] = {}  # the elements that they point at
        for statement in statements:
            self.statements.append(self._store(statement) if isinstance(statement, tirx.BufferStore) else statement)

    def _store(self, store: tirx.BufferStore) -> tirx.Stmt:
        """Empty assembly on a sum keeps its multiplication from falling behind the loads that follow."""
        value = store.value
        for name in self._names:
            rule = (tirx.Cast, TensorLoad), lambda node, name=name: self._once(node, name)
            value = tvm_ffi.structural_map(value, rule, order="pre")
        dtype = str(value.ty.dtype)
        if dtype in _REGISTERS and not value.same_as(store.value):
            value = assembly(dtype, "", f"={_REGISTERS[dtype]},0", value)
        return tirx.BufferStore(store.buffer, value, store.indices)

    def _once(self, node: Expr, name: str) -> Expr:
        """A load, or a load that is widened. LLVM would repeat it after each piece of assembly."""
        load = node.value if isinstance(node, tirx.Cast) else node
        if not isinstance(load, TensorLoad) or load.source.name != name:
            return node
        if (key := tvm_ffi.StructuralKey(node)) not in self._loaded:
            turns = self._loads.get((str(load.ty.dtype), str(node.ty.dtype)))
            value = assembly(str(node.ty.dtype), *self._spelled(load, next(turns))) if turns else node
            register = tirx.decl_buffer((1,), node.ty.dtype, "loaded", layout=None)
            self.statements += [tirx.AllocBuffer(register), tirx.BufferStore(register, value, [0])]
            self._loaded[key] = tirx.BufferLoad(register, [0])
        return self._loaded[key]

    def _spelled(self, load: TensorLoad, spelling: Load) -> tuple[str, str, Expr, Expr]:
        (buffer, base, element), _ = elements(load.source, load.indices[0])
        size, pointers = DataType(str(buffer.dtype)).itemsize, self._pointers.setdefault(buffer, [])
        if not (near := [start for start in pointers if (element - start) * size in spelling.reach]):
            pointers += (near := [element + -spelling.reach.start // size])
        pointer = tirx.address_of(tirx.BufferLoad(buffer, [base + near[0]]))
        return (
            spelling.text,
            f"{spelling.outputs},{spelling.pointer},i",
            pointer,
            tirx.const((element - near[0]) * size, "int32"),
        )
