"""Generates the model's part of weights.c: the program that packs."""

import hashlib

from tvm_rnn.compiler.linking.entry import Entry
from tvm_rnn.compiler.linking.interface import Interface
from tvm_rnn.compiler.packing import Packing
from tvm_rnn.runtime.library import FIRST_WEIGHTS_REFUSAL


def source(packing: Packing, prefix: str, size: int, code: str) -> str:
    """`size` is that of the packed block. The stamp follows from the `code` that reads it, so no other's set passes."""
    entry = Entry(Interface(packing.program), {prefix: packing.kernels}, packing.placement)
    scratch = packing.placement.workspace.size.bytes
    outputs = [*(f"block + {start}" for start in packing.starts), "verdict"]
    lines = [
        *entry.prototypes(),
        f"enum {{ PARAMETERS = {packing.parameters}, PACKED_BYTES = {size}, PACKING_SCRATCH = {scratch} }};",
        f"enum {{ VERDICTS = {len(packing.messages)}, FIRST_WEIGHTS_REFUSAL = {FIRST_WEIGHTS_REFUSAL} }};",
        "static int execute_packing(void *values, char *block, char *verdict, char *workspace) {",
        f"  __attribute__((unused)) void *input[] = {{values}}, *const output[] = {{{', '.join(outputs)}}};",
        "  __attribute__((unused)) const int64_t threads = 0, turn = 0;",
        "  Probe *const probe = NULL;",
        *(f"  {line}" for line in entry.execute()),
        "}",
    ]
    stamp = hashlib.sha256("\n".join([code, *lines]).encode()).hexdigest()[:15]
    return "\n".join([f"#define STAMP UINT64_C(0x1{stamp})", *lines, ""])
