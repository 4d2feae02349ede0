"""The schedule of one register tile of a matrix product."""

from collections.abc import Callable, Iterable
from functools import cache
from inspect import signature
from typing import NamedTuple

import numpy as np
import tvm_ffi
from tvm import DataType, s_tir, te, tirx
from tvm.ir import Call, Expr

from tvm_rnn.ops import linear
from tvm_rnn.ops.epilogue import Epilogue
from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.lowering import flattened, is_zero, lower, schedule_of, set_last_apart
from tvm_rnn.schedules.routine import ALIGNMENT, Index, index
from tvm_rnn.schedules.weights.packing import Panel


class Tile(NamedTuple):
    machine: Machine
    panel: Panel
    rows: int
    panels: int
    columns: int  # of each panel. Threads share out those of a panel that is left over.
    lanes: int  # float32 values in a vector
    x_stride: int  # bytes between rows
    y_stride: int
    prefetch: int = 0  # bytes ahead of the weights that are being read
    epilogue: Epilogue = Epilogue()


def _operands(tile: Tile) -> dict[str, te.Tensor]:
    """What the family's plain loop reads, by name."""
    panel, family = tile.panel, tile.panel.family
    scales = family.row_scales or panel.blocks
    shapes = {
        "x": ((tile.rows, panel.blocks, panel.block * family.x_bytes // DataType(family.x).itemsize), family.x),
        "x_scale": ((tile.rows, scales), "float32"),
        "weight": ((tile.panels, panel.blocks, panel.block, tile.columns), family.weight),
        "weight_scale": ((tile.panels, scales, tile.columns), "float32"),
        "bias": ((tile.panels, tile.columns), "float32"),
    }
    wanted = {name: shape for name, shape in shapes.items() if name in signature(family.plain_loop).parameters}
    wanted |= {"x_correction": ((tile.rows, scales), "int32")} if family.weight_offset else {}
    return {name: te.placeholder(*shape, name) for name, shape in wanted.items()}


@cache
def tile_function(tile: Tile) -> tirx.PrimFunc:
    """y = epilogue(x @ weight + bias) for one tile, as a function of `_operands`, the epilogue's, bias and y."""
    panel, family, operands = tile.panel, tile.panel.family, _operands(tile)
    sums, epilogue = family.plain_loop(panel.steps, **operands), tile.epilogue
    bias = operands.pop("bias") if "bias" in operands else te.placeholder((tile.panels, tile.columns), name="bias")
    extras = [te.placeholder(sums.shape, name=name) for name in epilogue.names]
    y = te.compute(sums.shape, lambda r, p, j: epilogue(sums(r, p, j), [extra(r, p, j) for extra in extras]), "y")
    schedule = s_tir.Schedule(_starting_from_bias(schedule_of([*operands.values(), *extras, bias, y]).mod["main"]))
    _schedule(schedule, tile)
    strides = {
        **dict.fromkeys(("x", "x_scale", "x_correction"), (tile.x_stride,)),
        "weight": (panel.size, panel.block_bytes, panel.step_bytes),
        "weight_scale": (panel.size, 4 * panel.columns if family.row_scales else panel.block_bytes),
        "bias": (panel.size,),
        "y": (tile.y_stride,),
        **{name: (tile.y_stride * per_row,) for name, per_row in zip(epilogue.names, epilogue.per_row, strict=True)},
    }
    function = lower(schedule.mod["main"], tile.machine, strides)
    if family.instruction:
        function = _with_instruction(function, family.instruction, 4 * tile.machine.lanes)
    if tile.prefetch:
        function = _with_prefetches(function, tile)
    return tile.machine.ordered(
        function, {"x": "factors", "weight": "vectors"} | ({"bias": "biases"} if tile.rows > 1 else {})
    )


def _vectors(tile: Tile) -> int:
    return tile.panels * tile.columns // tile.lanes


def _starting_from_bias(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Sums that start from the bias save two instructions each. TVM's own can only start from zero."""
    bias = function.params[-2]

    def moved(block: s_tir.SBlock) -> s_tir.SBlock:
        if block.name_hint != "sums":
            return block
        init = tirx.BufferStore(block.init.buffer, tirx.BufferLoad(bias, block.init.indices[1:]), block.init.indices)
        return s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, block.body, init)

    return function.with_body(tvm_ffi.structural_map(function.body, (s_tir.SBlock, moved)))


def _schedule(schedule: s_tir.Schedule, tile: Tile) -> None:
    """The loop over blocks is the only one that remains, so every sum has a register of its own."""
    panel, family = tile.panel, tile.panel.family

    def unroll_tile(
        row: object, panels: object, column: object, *outer: object, lanes: int = tile.lanes, are_scalars: bool = False
    ) -> None:
        vector, lane = schedule.split(column, [None, lanes])
        # The operand with fewer registers stays loaded while the other passes by.
        registers = (row, panels, vector) if tile.rows > _vectors(tile) else (panels, vector, row)
        schedule.reorder(*outer, *registers, lane)
        for loop in (*outer[1:], *registers):
            schedule.unroll(loop)
        (schedule.unroll if are_scalars else schedule.vectorize)(lane)

    unroll_tile(*schedule.get_loops("y"))
    if family.row_scales:
        schedule.compute_inline("scaled")
    sums = "dots" if family.row_scales else "sums"
    row, panels, column, block, *step = schedule.get_loops(sums)
    unroll_tile(row, panels, column, block, *step, are_scalars=family.sums_across and not family.has_blocks)
    if family.has_blocks:
        schedule.compute_at("dots", block, preserve_unit_loops=True)
        *axes, step = schedule.get_loops("dots")[-4:]
        unroll_tile(*axes, step, lanes=tile.lanes * family.columns, are_scalars=family.sums_across)
        schedule.unroll(step)
        schedule.decompose_reduction("dots", step)
    schedule.decompose_reduction(sums, block)
    if panel.steps % panel.block:
        set_last_apart(schedule, block)


def _with_instruction(function: tirx.PrimFunc, instruction: Callable[..., Expr], size: int) -> tirx.PrimFunc:
    """Replaces each `total + dot(...)`, a register of `size` bytes at a time."""

    def replaced(node: tirx.Add) -> Expr:
        if not isinstance(node.b, Call) or node.b.op.name != linear.DOT:
            return node
        operands, lanes = (node.a, *node.b.args), node.ty.dtype.lanes
        if (registers := node.ty.dtype.itemsize // size) <= 1:
            return instruction(*operands)
        parts = np.arange(lanes).reshape(registers, -1).tolist()
        results = [instruction(*(tirx.Shuffle([operand], part) for operand in operands)) for part in parts]
        return tirx.Shuffle(results, list(range(lanes)))

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Add, replaced)))


def _with_prefetches(function: tirx.PrimFunc, tile: Tile) -> tirx.PrimFunc:
    """One for each cache line of the panels, spread among the reads. A prefetch of no memory does no harm."""
    panel, pointers = tile.panel, {parameter.name: parameter for parameter in function.params}

    def ahead(name: str, start: Index, offsets: Iterable[int]) -> list[tirx.Stmt]:
        base = tirx.handle_add_byte_offset(pointers[name], index(start))
        return [tile.machine.prefetch(base, offset) for offset in offsets]

    def weights(start: Index, first: int, end: int) -> list[tirx.Stmt]:
        lines = range(first + tile.prefetch, end + tile.prefetch, ALIGNMENT)
        return ahead("weight", start, (number * panel.size + line for line in lines for number in range(tile.panels)))

    statements = list(flattened(function.body))
    place = next((place for place, statement in enumerate(statements) if isinstance(statement, tirx.For)), None)
    if place is None:
        return function.with_body(tirx.SeqStmt(_spread(weights(0, 0, panel.size), statements)))
    loop = statements[place]
    body = _spread(weights(loop.loop_var * panel.block_bytes, 0, panel.block_bytes), list(flattened(loop.body)))
    if tile.rows > 1 and tile.machine.in_order:  # a miss stops such a core, and rows are too many streams to follow
        start = loop.loop_var * panel.block * panel.family.x_bytes
        body = _spread(ahead("x", start, (row * tile.x_stride + 2 * ALIGNMENT for row in range(tile.rows))), body)
    after = _spread(weights(0, int(loop.extent) * panel.block_bytes, panel.size), statements[place + 1 :])
    loop = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, tirx.SeqStmt(body))
    return function.with_body(tirx.SeqStmt([*statements[:place], loop, *after]))


def _spread(extras: list[tirx.Stmt], statements: list[tirx.Stmt]) -> list[tirx.Stmt]:
    """Evenly, after the first statement that computes anything."""
    result = list(statements)
    first = next(
        place for place, s in enumerate(statements) if isinstance(s, tirx.BufferStore) and not is_zero(s.value)
    )
    for number, extra in reversed(list(enumerate(extras))):
        result.insert(first + 1 + number * (len(statements) - first) // len(extras), extra)
    return result
