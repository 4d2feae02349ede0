"""The sizes of a call's memory, as constants and macros of the header."""

from collections.abc import Iterator, Mapping
from itertools import combinations, islice
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from tvm_rnn.compiler.linking.bare.polynomials import LARGER
from tvm_rnn.compiler.linking.bare.sizing import Function
from tvm_rnn.compiler.linking.header import CInterface
from tvm_rnn.errors import Error

_LENGTHS = (*range(2, 17), *(2**power for power in range(5, 17)))  # to try, if a model refuses a dimension of 1
_MOST_TRIES = 2000


class Sizes(NamedTuple):
    dims: dict[str, int]  # of the call that they are for
    bytes: dict[str, int]  # by the names of the constants


def smallest(functions: Mapping[str, Function], manifest: Mapping[str, Any]) -> Sizes:
    """For the smallest useful call."""
    for dims in islice(_small_calls(manifest), _MOST_TRIES):
        results = {name: function(list(dims.values())) for name, function in functions.items()}
        found = {name: result.value for name, result in results.items() if result and result.value is not None}
        if found.keys() != functions.keys():
            raise ValueError(f"clang left more than arithmetic in {', '.join(functions.keys() - found.keys())}")
        if found["WORKSPACE_SIZE"]:
            return Sizes(dims, found)
    free = ", ".join(manifest["dims"])
    raise Error(
        f"the header must give the memory of one call, but the model refuses the usual sizes for {free}: "
        "fix them with `shapes`"
    )


def _small_calls(manifest: Mapping[str, Any]) -> Iterator[dict[str, int]]:
    dims, stream = dict.fromkeys(manifest["dims"], 1), manifest["stream"]
    dims |= {each["dim"]: n for each in manifest["implied"] if isinstance(n := each["equals"], int) and n > 0}
    for spec in manifest["inputs"]:
        if stream and spec["name"] in stream["inputs"]:
            dims[spec["shape"][stream["inputs"][spec["name"]]]] = stream["hops"][spec["name"]]
    yield (dims := {name: dims[name] for name in manifest["dims"]})
    for count in range(1, len(dims) + 1):
        for length in _LENGTHS:
            yield from (dims | dict.fromkeys(names, length) for names in combinations(dims, count))


def declarations(interface: CInterface, functions: Mapping[str, Function], sizes: Sizes, stack: int) -> str:
    guard, fields = interface.name.upper(), interface.dims
    call = ", ".join(f"{field} = {size}" for field, size in zip(fields, sizes.dims.values(), strict=True))
    plain, free = Path(__file__).with_name("constants.h").read_text("utf-8").split("\n\n", 1)
    macros = [
        f"#define {guard}_{name}_AT({', '.join(fields)}) ({formula})"
        for name in ("WORKSPACE_SIZE", "STATE_SIZE")
        if (formula := functions[name]([f"({field})" for field in fields])) is not None
    ]
    return Template(f"\n{plain}\n" + f"\n{free}" * bool(fields and macros)).substitute(
        name=interface.name,
        guard=guard,
        call=f"a call with {call}" if fields else "any call",
        sizes="\n".join(f"#define {guard}_{name} {size}" for name, size in sizes.bytes.items()),
        stack=stack,
        larger=LARGER,
        macros="\n".join(macros),
    )
