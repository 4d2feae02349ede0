"""The sizes of the time loop: how sequences are grouped, and how time is cut into chunks."""

from typing import NamedTuple

from tvm.ir import Expr

from tvm_rnn.ops.recurrent import Recurrent
from tvm_rnn.schedules.matmul.product import worth_a_thread
from tvm_rnn.schedules.routine import Index, Signature, ceil_div, larger, select
from tvm_rnn.schedules.settings import Settings

GROUP = 16  # sequences that share one pass over the weights: enough to make the product compute-bound
CHUNK_BYTES = 480 * 1024  # the most that a chunk's inputs and their products may take, over all threads
# Where memory is scarce, rows beyond one tile's gain little, as there is no large cache to keep the weights in.
SMALL_ROWS, SMALL_CHUNK_BYTES = 4, 2 * 1024
TINY_BYTES = 16 * 1024  # of float32 weights that stay in any core's first cache


class Plan(NamedTuple):
    """What is settled while building. Scratch holds each vector for `slots` sequences, and `chunk` rows of input."""

    slots: int  # the most sequences in a group
    rows: int | None  # the sequences that run in each step, if that never changes
    usual_rows: int  # and the number to choose tiles for
    chunk: int  # the most rows, over steps and sequences, whose input product is computed together
    chunk_rows: int | None  # the rows in each chunk, if that never changes
    workers: int  # threads that take whole groups, each with scratch of its own
    to_and_fro: bool  # whether the weights are walked both ways, so that a cache which they overflow still serves some


def make_plan(layer: Recurrent, signature: Signature, settings: Settings) -> Plan:
    steps, batch = signature.integers
    size, tiny = group_size(layer, settings, steps, batch), 4 * _weights(layer) < TINY_BYTES
    known_batch, most = isinstance(batch, int), _most_in_group(layer, settings, batch)
    slots = size if isinstance(size, int) else min(batch, most) if known_batch else most

    full_groups = known_batch and isinstance(size, int) and batch % size == 0
    rows = slots if full_groups and not layer.is_ragged else None

    chunk = slots if isinstance(steps, int) and steps <= 1 else _chunk(layer, settings, steps, slots, tiny)
    all_rows = rows * steps if rows and isinstance(steps, int) else 0
    all_rows = 1 if settings.machine.is_small and chunk == 1 else all_rows
    return Plan(
        slots=slots,
        rows=1 if slots == 1 else rows,
        usual_rows=slots if known_batch else 1,
        chunk=chunk,
        chunk_rows=all_rows if 0 < all_rows <= chunk else None,
        workers=1 if known_batch and batch * len(layer.cells) <= 1 else settings.threads,
        to_and_fro=not tiny and not settings.machine.is_small,
    )


def worth_threads(layer: Recurrent, settings: Settings, steps: Index, batch: Index) -> bool | Expr:
    return settings.threads > 1 and steps * batch * _weights(layer) >= worth_a_thread(settings)


def group_size(layer: Recurrent, settings: Settings, steps: Index, batch: Index) -> Index:
    """Threads take whole directions and groups if there are any to share out, as those never wait for each other."""
    is_shared_out = not _rounds_together(layer) and worth_threads(layer, settings, steps, batch)
    for_threads = select(is_shared_out, ceil_div(settings.threads, len(layer.cells)), 1)
    groups = larger(ceil_div(batch, _most_in_group(layer, settings, batch)), for_threads)
    return larger(ceil_div(batch, groups), 1)


def _most_in_group(layer: Recurrent, settings: Settings, batch: Index) -> int:
    """On a small machine a batch that is left free is nearly always one, which should not pay for more."""
    if _rounds_together(layer):
        return max(batch, 1) if isinstance(batch, int) else GROUP
    if not settings.machine.is_small:
        return GROUP
    return min(max(SMALL_CHUNK_BYTES // _row_bytes(layer), SMALL_ROWS), GROUP) if isinstance(batch, int) else 1


def _rounds_together(layer: Recurrent) -> bool:
    """Whether one range rounds the states of all its sequences, which must then be in one group."""
    grid = layer.cells[0].hidden.grid
    return bool(grid and grid.is_shared)


def _row_bytes(layer: Recurrent) -> int:
    cell = layer.cells[0]
    return 4 * (cell.input_width + cell.gates * cell.units)


def _weights(layer: Recurrent) -> int:
    cell = layer.cells[0]
    return cell.hidden.weight.size + (cell.input.weight.size if cell.input else 0)


def _chunk(layer: Recurrent, settings: Settings, steps: Index, slots: int, tiny: bool) -> int:
    """Long chunks reread the input weights less often; short ones keep their products in the first cache."""
    wanted = settings.choices.pick("chunk", 32 if tiny else 128, (16, 32, 64, 128))
    room, least = CHUNK_BYTES, 8
    if settings.machine.is_small:  # steps that are left free mostly come one at a time
        room, least = SMALL_CHUNK_BYTES, SMALL_ROWS if isinstance(steps, int) else 1
    allowed = max(room // settings.threads // _row_bytes(layer), least)
    return max(1, min(wanted, allowed) // slots) * slots
