"""Joins LLVM's assembly of several files into one, in which only the interface is global.

An app's `memcpy` and `__aeabi_*` then never meet ours. A linker cannot hide a symbol in an archive, and zig has no tool
that can.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

_SYMBOL = r"[A-Za-z_.][\w.$]*"
_ALIAS = re.compile(rf"({_SYMBOL}) = ")
_STRING = re.compile(r"\s*\.asci[iz]\s")
_PROCESSOR = ".syntax", ".cpu", ".fpu", ".arch_extension", ".eabi_attribute"
# GNU ld complains if an app's wchar_t, enums or half floats differ, though the interface has none. We use no PACBTI.
_IDLE_CLAIM = re.compile(r"\s*\.eabi_attribute\s+(18|26|38|50|52),")
_LINKAGE = ".globl", ".weak", ".hidden", ".protected", ".local"
_UNWINDING = ".fnstart", ".fnend", ".cantunwind", ".save", ".vsave", ".pad", ".setfp", ".movsp"
_DROPPED = frozenset((*_PROCESSOR, *_LINKAGE, *_UNWINDING, ".file", ".loc"))


@dataclass(frozen=True)
class Piece:
    """A function, a constant, or another name for one."""

    name: str
    section: str  # in the file that it came from, or empty for another name
    lines: Sequence[str]

    @cached_property
    def statements(self) -> list[tuple[str, str]]:
        """Each instruction or directive, and its operands."""
        parts = (line.split(None, 1) for line in self.lines if not _STRING.match(line))
        return [(part[0], part[1]) for part in parts if part[1:] and part[0] not in (".type", ".size")]

    @cached_property
    def mentions(self) -> set[str]:
        return {word for _, operands in self.statements for word in re.findall(_SYMBOL, operands)}


def pieces(text: str, tag: str) -> dict[str, Piece]:
    """Every file numbers its labels from 0, so they get its `tag`. Its private functions get names that tools show."""
    functions = set(re.findall(r"\.type\s+(\.L\S+),%function", text))

    def renamed(label: re.Match[str]) -> str:
        return f"{label[1]}.{tag}" if label[0] in functions else f".L{tag}.{label[1]}"

    found, section = {}, ".text"
    lines: list[str] = []
    for raw in text.split("\n"):
        line = raw if _STRING.match(raw) else re.sub(r"(?<![\w.])\.L([\w.$]+)", renamed, raw.partition("@")[0])
        first, *others = line.replace(",", " ", 1).split(None, 2) or [""]
        if first in (".section", ".text", ".data", ".bss"):
            section = others[0] if others else first
        elif alias := _ALIAS.match(line):
            found[alias[1]], lines = Piece(alias[1], "", [line]), []
        elif first == ".comm":
            found[others[0]], lines = Piece(others[0], ".bss", [line]), []
        elif first == ".size":
            found.setdefault(others[0], Piece(others[0], section, [*lines, line]))
            lines = []
        elif first and first not in _DROPPED and not first.startswith(".cfi_"):
            lines.append(line)
    return found


def reached(known: Mapping[str, Piece], roots: Iterable[str]) -> dict[str, Piece]:
    """The pieces that the `roots` need, in the order that they are known."""
    waiting, needed = set(roots), set()
    while waiting:
        needed.add(name := waiting.pop())
        waiting |= (known[name].mentions & known.keys()) - needed
    return {name: piece for name, piece in known.items() if name in needed}


def processor(text: str) -> list[str]:
    """The directives that name the processor. The assembler then refuses any instruction that it lacks."""
    start = text.partition("\t.file")[0].splitlines()
    return [line for line in start if line.strip().startswith(_PROCESSOR) and not _IDLE_CLAIM.match(line)]


def joined(chosen: Iterable[Piece], exported: Iterable[str], kept_section: str) -> Iterator[str]:
    """Each piece gets a section of its own, which `--gc-sections` can drop, unless it is in the `kept_section`."""
    yield from (f".globl {name}" for name in exported)
    for piece in chosen:
        if piece.section.startswith(".text"):
            yield f'.section .text.{piece.name},"ax",%progbits'
        elif piece.section.startswith(".rodata"):
            yield f'.section {kept_section if piece.section == kept_section else f".rodata.{piece.name}"},"a",%progbits'
        elif piece.section:
            raise ValueError(f"{piece.name} is writable")
        yield from piece.lines
