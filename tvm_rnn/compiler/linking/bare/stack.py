"""The deepest stack that Thumb code can reach, from its frames and its calls."""

import re
from collections.abc import Iterable, Iterator, Mapping
from graphlib import TopologicalSorter

from tvm_rnn.compiler.linking.bare.listing import Piece

_BRANCH = re.compile(r"bl?(eq|ne|cs|hs|cc|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)?(\.w)?")
_REGISTER_BYTES = {"d": 8, "q": 16}  # any other has 4
_FRAME_POINTERS = "r7", "r11"
_READS_ITS_FIRST = "ldm", "stm", "vldm", "vstm", "str", "cmp"


def deepest(pieces: Mapping[str, Piece], roots: Iterable[str]) -> int:
    """In bytes. A function whose address is taken may be called from beneath any callee of the one that takes it."""
    needs = {name: piece.mentions & pieces.keys() for name, piece in pieces.items()}
    depth: dict[str, int] = {}
    for name in TopologicalSorter(needs).static_order():  # which refuses recursion
        called = {operands.strip() for word, operands in pieces[name].statements if _BRANCH.fullmatch(word)}
        direct = max((depth[callee] for callee in needs[name] & called), default=0)
        depth[name] = sum(_growth(pieces[name])) + direct + sum(depth[other] for other in needs[name] - called)
    return max(depth[name] for name in roots)


def _growth(function: Piece) -> Iterator[int]:
    """The bytes that each instruction may take from the stack. LLVM gives them back before it loops."""
    latest: dict[str, tuple[str, str]] = {}  # the last instruction that had each register as its first operand
    for word, operands in function.statements:
        first, _, rest = (part.strip() for part in operands.partition(","))
        if word.startswith(("push", "vpush")) or (word.startswith(("stmdb", "vstmdb")) and first == "sp!"):
            yield sum(_REGISTER_BYTES.get(name[0], 4) for name in re.findall(r"\w+", operands.partition("{")[2]))
        elif lowered := re.search(r"\[sp(?:, #-(\d+)\]!|\], #-(\d+))", operands):
            yield int(lowered[1] or lowered[2])
        elif first == "sp" and not word.startswith(_READS_ITS_FIRST):
            constant = re.fullmatch(r"(?:sp, )?#(\d+)", rest)
            source, how = latest.get(rest, ("", "")) if word.startswith("mov") else ("", "")
            if constant and word.startswith(("add", "sub")):
                yield int(constant[1]) * word.startswith("sub")
            elif source == "bfc":  # it aligns the frame, which was aligned to 4
                yield 2 ** int(how.rpartition("#")[2]) - 4
            elif rest not in _FRAME_POINTERS and how.partition(",")[0] not in _FRAME_POINTERS:
                raise ValueError(f"the stack of {function.name} has no bound, because of `{word} {operands}`")
        latest[first] = word, rest
