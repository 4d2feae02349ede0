"""Export's symbolic sizes, as ours."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint
from tvm import tirx

from tvm_rnn.errors import mismatch
from tvm_rnn.frontends.torch.recurrent import OPERATOR
from tvm_rnn.model.graph import Dim, UnknownShapeError, simplified, wide

Symbols = Mapping[Any, Dim]

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Min": tirx.min,
    "Max": tirx.max,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
# By how much the difference of a comparison's two sides breaks it.
_EXCESS: dict[str, Callable[[Any], Any]] = {
    "<": lambda d: d + 1,
    "<=": lambda d: d,
    ">": lambda d: 1 - d,
    ">=": lambda d: -d,
    "==": lambda d: tirx.max(d, -d),
    "!=": lambda d: 1 - tirx.max(d, -d),
}
_TORCH, _OURS = (f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))


def expression_of(size: Any) -> Any:
    """An int, or a SymPy expression."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(expression) if getattr(expression, "is_Integer", False) else expression


def dim(size: Any, symbols: Symbols) -> Dim:
    expression = expression_of(size)
    if isinstance(expression, int):
        return expression
    if expression in symbols:
        return symbols[expression]
    kind, parts = type(expression).__name__, [dim(part, symbols) for part in expression.args]
    if kind == "Pow" and isinstance(parts[1], int) and parts[1] > 0:
        kind, parts = "Mul", [parts[0]] * parts[1]
    if kind not in _ARITHMETIC:
        raise UnknownShapeError
    return simplified(reduce(_ARITHMETIC[kind], map(wide, parts)))


def _file(guard: Any) -> str:
    return getattr(guard.sloc.framework_loc, "filename", _TORCH)


def pinned(example: torch.Tensor) -> dict[Any, bool]:
    """The symbols that export found to have one value, and whether PyTorch's own code alone says so."""
    environment = example.fake_mode.shape_env
    found: dict[Any, bool] = {}
    for guard in environment.guards:
        condition = environment.replace(guard.expr)
        if condition.is_Equality and len(condition.free_symbols) == 1:
            (symbol,) = condition.free_symbols
            if any(side.is_Integer and side > 0 for side in condition.args):
                found[symbol] = found.get(symbol, True) and _file(guard).startswith(_TORCH)
    return found


def input_sizes(program: torch.export.ExportedProgram, inputs: Mapping[str, torch.fx.Node]) -> dict[Any, int | str]:
    """For each symbol in the inputs' shapes, its one value or else a name."""
    roles: dict[Any, str] = {}
    for node in program.graph.find_nodes(op="call_function", target=OPERATOR):
        order = ("batch", "steps") if node.args[-1] else ("steps", "batch")
        for size, role in zip(node.args[0].meta["val"].shape, order, strict=False):
            if role not in roles.values() and getattr(expression_of(size), "is_Symbol", False):
                roles.setdefault(expression_of(size), role)
    found: dict[Any, int | str] = {}
    for name, node in inputs.items():
        fixed = pinned(node.meta["val"])
        for axis, size in enumerate(node.meta["val"].shape):
            if getattr(symbol := expression_of(size), "is_Symbol", False):
                free = roles.get(symbol, f"{name}_{axis}")
                found.setdefault(symbol, optimization_hint(size) if symbol in fixed else free)
    return found


def declared(name: str, tensor: torch.Tensor, names: Mapping[Any, int | str]) -> list[int | str]:
    """A size that is a formula of others has a name of its own, and is compared with that formula on every call."""
    shape = map(expression_of, tensor.shape)
    return [size if isinstance(size, int) else names.get(size, f"{name}_{axis}") for axis, size in enumerate(shape)]


def assumptions(example: torch.Tensor, symbols: Symbols) -> Iterator[Dim]:
    """A number that must be zero for each comparison of sizes that the module's own code made, such as in an `if`."""
    for guard in example.fake_mode.shape_env.guards:
        condition = example.fake_mode.shape_env.replace(guard.expr)
        if _file(guard).startswith((_TORCH, _OURS)) or not condition.free_symbols:
            continue
        if not condition.is_Relational:
            raise mismatch(f"the test of sizes at {guard.sloc}", "one comparison", condition)
        difference = wide(dim(condition.lhs - condition.rhs, symbols))
        excess = simplified(tirx.max(_EXCESS[condition.rel_op](difference), wide(0)))
        if isinstance(excess, int) and excess:
            raise mismatch(f"the test of sizes at {guard.sloc}", "the outcome that example_inputs gave", "the other")
        yield excess
