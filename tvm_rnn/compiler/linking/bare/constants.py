"""The sizes of a call's memory, as constants and macros of the header."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice, product
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from tvm_rnn.compiler.linking.bare.polynomials import LARGER
from tvm_rnn.compiler.linking.bare.sizing import Function
from tvm_rnn.compiler.linking.header import CInterface

_LENGTHS = (*range(2, 17), *(2**power for power in range(5, 17)))  # to try, if a model refuses a dimension of 1
_MOST_GROUPS, _MOST_SCANNED = 32, 512
_OF_A_CALL = "WORKSPACE_SIZE", "STATE_SIZE"


class Sizes(NamedTuple):
    dims: dict[str, int] | None  # of the call that they are for
    bytes: dict[str, int]  # by the names of the constants


def smallest(functions: Mapping[str, Function], manifest: Mapping[str, Any]) -> Sizes:
    """For the smallest useful call. If none is found, there are only the sizes that need no call."""
    dims = _smallest_call(functions["WORKSPACE_SIZE"], _least_dims(manifest))
    results = {
        name: each.at(dims or {}) for name, each in functions.items() if dims is not None or name not in _OF_A_CALL
    }
    return Sizes(dims, {name: size for name, size in results.items() if size is not None})


def _smallest_call(workspace: Function, least: dict[str, int]) -> dict[str, int] | None:
    # A model that refuses a length compares it with a number, or divides it by one.
    named = {n + step for n in workspace.literals for step in (0, 1) if 1 < n < _LENGTHS[-1]}
    lengths = [*_LENGTHS, *sorted(named - {*_LENGTHS})]
    if (dims := next(filter(workspace.at, _calls(least, lengths)), None)) is None:
        return None
    for name in least:
        shorter = sorted(n for n in {*range(_MOST_SCANNED), *lengths} if least[name] <= n < dims[name])
        dims = next(filter(workspace.at, [dims | {name: n} for n in shorter]), dims)
    return dims


def _least_dims(manifest: Mapping[str, Any]) -> dict[str, int]:
    dims, stream = dict.fromkeys(manifest["dims"], 1), manifest["stream"]
    dims |= {each["dim"]: n for each in manifest["implied"] if isinstance(n := each["equals"], int) and n > 0}
    for spec in manifest["inputs"]:
        if stream and spec["name"] in stream["inputs"]:
            dims[spec["shape"][stream["inputs"][spec["name"]]]] = stream["hops"][spec["name"]]
    return {name: dims[name] for name in manifest["dims"]}


def _calls(least: dict[str, int], lengths: Sequence[int]) -> Iterator[dict[str, int]]:
    """The least, and then each length for all dimensions or for some."""
    yield least
    groups = (names for count in (len(least), *range(1, len(least))) for names in combinations(least, count))
    for length, names in product(lengths, islice(groups, _MOST_GROUPS)):
        yield least | dict.fromkeys(names, length)


def declarations(interface: CInterface, functions: Mapping[str, Function], sizes: Sizes, stack: int) -> str:
    guard, fields = interface.name.upper(), interface.dims
    call = ", ".join(f"{field} = {size}" for field, size in zip(fields, (sizes.dims or {}).values(), strict=False))
    fixed, plain, free = Path(__file__).with_name("constants.h").read_text("utf-8").split("\n\n")
    macros = [
        f"#define {guard}_{name}_AT({', '.join(fields)}) ({formula})"
        for name in _OF_A_CALL
        if (formula := functions[name]([f"({field})" for field in fields])) is not None
    ]
    parts = [fixed] * bool(sizes.bytes) + [plain] + [free.rstrip()] * bool(fields and macros)
    return Template("".join(f"\n{part}\n" for part in parts)).substitute(
        name=interface.name,
        guard=guard,
        call=f" for a call with {call}" * bool(call),
        sizes="\n".join(f"#define {guard}_{name} {size}" for name, size in sizes.bytes.items()),
        stack=stack,
        larger=LARGER,
        macros="\n".join(macros),
    )
