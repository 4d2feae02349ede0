"""Turns a module into a graph of core operators, over named tensors whose sizes are free wherever they can be."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from tvm_rnn.errors import Error, mismatch
from tvm_rnn.frontends.torch import sizes, substitutes
from tvm_rnn.frontends.torch.recurrent import CellCounter, WholeLayers

_DTYPES = (torch.float32, torch.int64, torch.int32, torch.bool)
_KEPT_WHOLE = ("linear", "layer_norm", "matmul", "avg_pool1d")


class FlatModule(torch.nn.Module):
    """A copy of a module in evaluation mode that takes and returns plain tensors."""

    def __init__(self, module: Any, example_inputs: Any) -> None:
        super().__init__()
        if not isinstance(module, torch.nn.Module):
            raise mismatch("module", "a torch.nn.Module", type(module).__name__)
        if not isinstance(example_inputs, torch.Tensor | tuple | list):
            raise mismatch("example_inputs", "a tensor or a tuple of arguments", type(example_inputs).__name__)
        arguments = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
        self.title = type(module).__name__
        self.mode: AbstractContextManager[Any] = nullcontext()
        try:
            self.module = _snapshot(module)
            named = inspect.signature(module.forward).bind(*arguments).arguments
            self.examples = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in _tensors(named)}
            self.leaves, self.structure = pytree.tree_flatten(arguments)
            self._check_types()
            with torch.no_grad(), warnings.catch_warnings(action="ignore"), CellCounter() as counter:
                result = self._call(*(tensor.clone() for tensor in self.examples.values()))
        except Error:
            raise
        except Exception as error:
            raise Error(f"cannot call {self.title} with example_inputs: {_first_line(error)}") from error
        self.repeats_a_cell = counter.repeated
        self.output_names = _output_names(result)
        if not self.examples or not self.output_names:
            raise mismatch(f"the inputs and results of {self.title}", "at least one tensor each", "none")

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with self.mode:
            return tuple(tensor for _, tensor in _tensors({"output": self._call(*tensors)}))

    def _call(self, *tensors: torch.Tensor) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return self.module(*pytree.tree_unflatten(leaves, self.structure))

    def _check_types(self) -> None:
        for name, tensor in [*self.examples.items(), *self.module.named_parameters()]:
            if tensor.dtype not in _DTYPES:
                raise mismatch(f"the dtype of {name!r}", "float32, int64, int32 or bool", tensor.dtype)


def export(module: FlatModule) -> ExportedProgram:
    decompositions = torch.export.default_decompositions()
    for name in _KEPT_WHOLE:
        decompositions.pop(getattr(torch.ops.aten, name).default)
    decompositions.update(substitutes.DECOMPOSITIONS)
    try:
        # Without this setting, every size that is 1 in the example would be fixed, and the others could not be 1.
        with shape_config.patch(backed_size_oblivious=True), warnings.catch_warnings(action="ignore"):
            examples = list(module.examples.values())
            program = _traced(module, examples).run_decompositions(decompositions)
            if (larger := _enlarged(module, program, examples)) is not examples:
                program = _traced(module, larger).run_decompositions(decompositions)
            return program
    except Error:
        raise
    except Exception as error:
        raise Error(f"torch.export cannot trace {module.title}: {_first_line(error)}") from error


def input_nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    return [placeholders[name] for name in program.graph_signature.user_inputs]


def _traced(module: FlatModule, examples: list[torch.Tensor]) -> ExportedProgram:
    free = tuple(dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO) for tensor in examples)
    module.mode = WholeLayers(cells=not module.repeats_a_cell)
    try:
        return torch.export.export(module, tuple(examples), dynamic_shapes=(free,), strict=False)
    finally:
        module.mode = nullcontext()


def _enlarged(module: FlatModule, program: ExportedProgram, examples: list[torch.Tensor]) -> list[torch.Tensor]:
    """Export takes some sizes of 1 for broadcasts, and fixes them. This doubles those that the module lets grow."""
    traced = [node.meta["val"] for node in input_nodes(program)]
    for symbol in (symbol for symbol, by_torch in sizes.pinned(traced[0]).items() if by_torch):
        trial = []
        for example, tensor in zip(examples, traced, strict=True):
            pairs = zip(example.shape, map(sizes.expression_of, tensor.shape), strict=True)
            trial.append(example.expand([2 if size == 1 and name == symbol else size for size, name in pairs]).clone())
        if any(new.shape != old.shape for new, old in zip(trial, examples, strict=True)):
            with suppress(Exception), torch.no_grad():
                module(*trial)
                examples = trial
    return examples


def _snapshot(module: torch.nn.Module) -> torch.nn.Module:
    attributes = [value for part in module.modules() for value in vars(part).values()]
    computed = {  # such as what weight_norm leaves behind, which deepcopy refuses
        id(value): value.detach().clone() for value in attributes if isinstance(value, torch.Tensor) and value.grad_fn
    }
    return copy.deepcopy(module, computed).cpu().eval()


def _tensors(named: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors within these values. One inside a tuple or dict has its position or key added to its name."""
    for name, value in named.items():
        if isinstance(value, torch.Tensor):
            yield name, value
        elif isinstance(value, Mapping | tuple | list):
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from _tensors({f"{name}_{key}": part for key, part in parts})


def _output_names(result: Any) -> list[str]:
    if isinstance(result, Mapping):
        return [str(name) for name, _ in _tensors(result)]
    count = len(list(_tensors({"output": result})))
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), repr(error))
