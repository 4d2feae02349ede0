"""Declares a model's inputs, and the offsets of those that are packed."""

from typing import NamedTuple

from tvm_rnn.errors import Error
from tvm_rnn.frontends.paddle.program import Operation, Program

_UNPACKING = ("sequence_pool", "shape", "fill_constant_batch_size_like")


class Inputs(NamedTuple):
    shapes: dict[str, list[int | str]]  # with those of the offsets
    lods: dict[str, str]  # for each packed input, the name of its offsets


def row_sources(op: Operation) -> list[str]:
    """The variables whose packing an operator's results may keep."""
    return [] if op.kind in _UNPACKING else [name for names in op.inputs.values() for name in names]


def _leaders(program: Program) -> dict[str, str]:
    """For each packed input, the first whose rows ever meet its own. Those must be packed alike."""
    leaders = {name: name for name in program.inputs if program.variables[name].lod_level}
    origins = dict(leaders)
    for op in program.operations:
        if met := {leaders[origins[name]] for name in row_sources(op) if name in origins}:
            first = min(met, key=program.inputs.index)
            leaders = {name: first if leader in met else leader for name, leader in leaders.items()}
            origins |= {name: first for names in op.outputs.values() for name in names}
    return leaders


def describe(program: Program) -> Inputs:
    leaders, found = _leaders(program), Inputs({}, {})
    prefixes = {name: f"{leader}_" * (leader != next(iter(leaders))) for name, leader in leaders.items()}
    for name in program.inputs:
        variable = program.variables[name]
        if variable.lod_level not in (0, 1) or (variable.lod_level and not variable.shape):
            raise Error(f"input {name!r} has lod_level {variable.lod_level}: export it with rows of level 0 or 1")
        first = "batch" if len(program.inputs) == 1 else f"{name}_batch"
        names = [first, *(f"{name}_{axis}" for axis in range(1, len(variable.shape)))]
        found.shapes[name] = [size if size >= 0 else own for size, own in zip(variable.shape, names, strict=False)]
        if name in leaders:  # Paddle does not hold packed rows to the size that was declared
            found.shapes[name][0], found.lods[name] = f"{prefixes[name]}rows", f"{prefixes[name]}lod"
    for name, lod in found.lods.items():
        if lod in program.inputs:
            raise Error(f"the offsets of input {name!r} need the name {lod!r}: export that input under another")
        found.shapes[lod] = [f"{prefixes[name]}offsets"]
    return found
