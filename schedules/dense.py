"""Schedules a dense layer over any number of rows."""

from tvm_rnn.ops.linear import Linear
from tvm_rnn.schedules.product import Product
from tvm_rnn.schedules.routine import Arena, Functions, Kernel, Routine, Signature, ceil_div, smaller
from tvm_rnn.schedules.settings import Settings

CHUNK_BYTES = 256 * 1024  # a chunk's rows pass once per panel, so they should stay in the second cache


def schedule(dense: Linear, signature: Signature, settings: Settings, functions: Functions) -> Kernel:
    (rows,) = signature.integers
    outputs, inputs = dense.weight.shape
    chunk = min(max(CHUNK_BYTES // (4 * (inputs + outputs)) // 24 * 24, 24), 192)
    known_rows = rows if isinstance(rows, int) and 0 < rows <= chunk else None
    chunk = known_rows or chunk
    constants, scratch = Arena(), Arena()
    name = "single_input" if known_rows == 1 else "input"
    product = Product(name, dense, settings, constants, known_rows, chunk)

    routine = Routine(functions)
    x, y, weights, memory = routine.pointer(), routine.pointer(), routine.pointer("uint8"), routine.pointer()
    rows, (threads, _) = routine.integer(rows), routine.context()
    # The caller's rows serve as they are, unless the product wants them padded.
    pads_x, pads_y = product.depth > inputs, product.width > outputs
    widths = product.depth * pads_x, product.width * pads_y, product.converted_bytes // 4
    padded_x, padded_y, converted = (memory + scratch.reserve(4 * chunk * width) // 4 for width in widths)
    with routine.loop(ceil_div(rows, chunk)) as number:
        count = routine.let(smaller(chunk, rows - number * chunk))
        source, target = x + number * chunk * inputs, y + number * chunk * outputs
        with routine.when(pads_x), routine.loop(count) as row:
            product.load_row(routine, padded_x + row * product.depth, source + row * inputs)
        operand, result = padded_x if pads_x else source, padded_y if pads_y else target
        product.emit(routine, weights, operand, product.depth, result, count, threads, converted)
        with routine.when(pads_y), routine.loop(count) as row:
            routine.copy(target + row * outputs, padded_y + row * product.width, outputs)
    return Kernel(routine.finish(), constants, scratch.size)
