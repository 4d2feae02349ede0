"""Evaluates the functions of sizing.c, at given dimensions or at named ones, so that no size is worked out twice.

clang inlines them and unrolls their loops. What is left in LLVM's IR is arithmetic, and branches that refuse a call.
"""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from graphlib import CycleError, TopologicalSorter

from tvm_rnn.compiler.linking.bare.formulas import Formula
from tvm_rnn.compiler.linking.bare.polynomials import NoBoundError

Value = Formula | None  # None if it is not known
_OPERAND = re.compile(r"%[\w.]+|(?<![\w#!.])-?\d+\b|\b(?:true|false|undef|poison)\b")
_REMARKS = re.compile(r" (range|initializes)\([^)]*\)|, !.*|;.*")
_LITERALS = {"true": Formula.of(1), "false": Formula.of(0), "undef": None, "poison": None}
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _masked(a: Formula, mask: Formula) -> Formula:
    """A mask that rounds down. LLVM clears those of its top bits that cannot matter."""
    if mask.value is None or (step := mask.value & -mask.value) == 0 or 0 <= mask.value < 2**30:
        raise NoBoundError
    return a // Formula.of(step) * Formula.of(step)


def _filled(a: Formula, mask: Formula) -> Formula:
    """A mask of the lowest bits, with which LLVM may round up."""
    if mask.value is None or mask.value < 0 or mask.value & (mask.value + 1):
        raise NoBoundError
    step = mask + Formula.of(1)
    return a // step * step + mask


def _inverted(a: Formula, mask: Formula) -> Formula:
    if mask.value != -1:
        raise NoBoundError
    return mask - a


def _power(bits: Formula) -> Formula:
    if bits.value is None:
        raise NoBoundError
    return Formula.of(2**bits.value)


def _truncated(a: Formula, b: Formula) -> Formula:
    if (b.value or 0) < 0:
        return _truncated(-a, -b)
    zero = Formula.of(0)
    return a // b if a.is_natural else a.larger(zero) // b - (-a).larger(zero) // b


_ARITHMETIC: dict[str, Callable[[Formula, Formula], Formula]] = {
    **dict.fromkeys(("add", "or disjoint"), operator.add),
    **dict.fromkeys(("mul", "times"), operator.mul),
    **dict.fromkeys(("larger", "llvm.smax.i64", "llvm.umax.i64"), Formula.larger),
    **dict.fromkeys(("smaller", "llvm.smin.i64", "llvm.umin.i64"), Formula.smaller),
    **dict.fromkeys(("floor_div", "udiv"), operator.floordiv),
    **dict.fromkeys(("floor_mod", "urem"), lambda a, b: a - a // b * b),
    **dict.fromkeys(("trunc_div", "sdiv"), _truncated),
    **dict.fromkeys(("trunc_mod", "srem"), lambda a, b: a - _truncated(a, b) * b),
    **dict.fromkeys(("lshr", "ashr"), lambda a, b: a // _power(b)),
    "shl": lambda a, b: a * _power(b),
    "sub": operator.sub,
    "llvm.usub.sat.i64": lambda a, b: (a - b).larger(Formula.of(0)),
    "llvm.abs.i64": lambda a, _: a.larger(-a),
    "and": _masked,
    "or": _filled,
    "xor": _inverted,
}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


class Function:
    def __init__(self, body: str) -> None:
        body = re.sub(r"switch [^]]*]", lambda switch: switch[0].replace("\n", ""), _REMARKS.sub("", body))
        parts = re.split(r"^([\w.]+):", body, flags=re.MULTILINE)
        self._blocks = {f"%{name}": text.split("\n") for name, text in zip(parts[1::2], parts[2::2], strict=True)}
        following = {name: re.findall(r"label (%[\w.]+)", "".join(lines)) for name, lines in self._blocks.items()}
        try:
            self._order = list(TopologicalSorter(following).static_order())[::-1]
        except CycleError:  # a loop that clang did not unroll
            self._order = []
        self.literals = {abs(int(word)) for word in _OPERAND.findall(body) if word.lstrip("-").isdigit()}

    def at(self, dims: Mapping[str, int]) -> int | None:
        return _number(self(list(dims.values())))

    def __call__(self, dims: Sequence[int | str]) -> Value:
        """With numbers it is the function's result. With names it is at least that."""
        values: dict[str, Value] = {}
        taken: dict[str, set[str]] = {first: set() for first in self._order[:1]}  # from where each may be entered
        results = []

        def read(word: str) -> Value:
            return values[word] if word[0] == "%" else _LITERALS[word] if word in _LITERALS else Formula.of(int(word))

        for block in filter(taken.__contains__, self._order):
            for line in filter(str.strip, self._blocks[block]):
                name, _, text = line.strip().rpartition(" = ")
                words = _OPERAND.findall(text)
                if text.startswith(("br ", "switch ")):
                    for target in _targets(words, read):
                        taken.setdefault(target, set()).add(block)
                elif text.startswith("ret "):
                    results.append(read(words[0]))
                elif text.startswith("phi "):
                    pairs = zip(words[::2], words[1::2], strict=True)
                    values[name] = _either(read(word) for word, source in pairs if source in taken[block])
                elif "@dimension" in text:
                    values[name] = Formula.of(dims[int(words[0])])
                elif name:
                    values[name] = _computed(text, [read(word) for word in words])
                elif not re.search(r"@llvm\.(assume|lifetime)|^unreachable", text):
                    return None
        return _either(results)


def functions(code: str) -> dict[str, Function]:
    """Those whose names are in capitals."""
    found = re.findall(r"^define [^@\n]*@([A-Z_]+)\(\).*?\n(.*?)^}", code, re.MULTILINE | re.DOTALL)
    return {name: Function(body) for name, body in found}


def _number(value: Value) -> int | None:
    return None if value is None else value.value


def _targets(words: Sequence[str], read: Callable[[str], Value]) -> Iterable[str]:
    """Where a branch may go. It has one label, or a condition and two, or a value, a default and its cases."""
    if len(words) == 1:
        return words
    otherwise, cases = (words[2], ["1", words[1]]) if len(words) == 3 else (words[1], words[2:])
    labels, choice = dict(zip(map(int, cases[::2]), cases[1::2], strict=True)), _number(read(words[0]))
    return [otherwise, *labels.values()] if choice is None else [labels.get(choice, otherwise)]


def _either(values: Iterable[Value]) -> Value:
    options = list(values)
    if all(option == options[0] for option in options):
        return options[0] if options else None
    known = [option for option in options if option is not None]
    return reduce(Formula.larger, known).as_bound() if len(known) == len(options) else None


def _computed(text: str, operands: list[Value]) -> Value:
    called, numbers = re.search(r"@([\w.]+)\(", text), [n for n in map(_number, operands) if n is not None]
    name = called[1] if called else "or disjoint" if text.startswith("or disjoint") else text.split()[0]
    if name == "select":
        choice = _number(operands[0])
        return _either(operands[1:]) if choice is None else operands[1 if choice else 2]
    if name in ("zext", "freeze"):
        return operands[0]
    if name == "sext" and numbers:
        return Formula.of(-numbers[0] if " i1 " in text else numbers[0])
    if name == "trunc" and numbers:
        return Formula.of(numbers[0] % 2 ** int(text.rpartition("i")[2]))
    if name == "icmp" and len(numbers) == 2:
        order = text.replace("samesign ", "").split()[1]
        return Formula.of(int(_ORDERS[order[-2:]](*(n % 2**64 if order[0] == "u" else n for n in numbers))))
    if name in _BITWISE and len(numbers) == 2:
        return Formula.of(_BITWISE[name](*numbers))
    if name in _ARITHMETIC and (a := operands[0]) is not None and (b := operands[1]) is not None:
        try:
            return _ARITHMETIC[name](a, b)
        except NoBoundError:
            pass
    return None
