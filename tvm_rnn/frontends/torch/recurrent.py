"""PyTorch's recurrent functions as one operator per layer, which export cannot unroll."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.overrides import TorchFunctionMode

from tvm_rnn.model import conventions
from tvm_rnn.errors import Error
from tvm_rnn.frontends.torch import substitutes
from tvm_rnn.ops import cells
from tvm_rnn.ops.activations import Activation
from tvm_rnn.ops.linear import Linear
from tvm_rnn.ops.recurrent import Recurrent

_GATES = {"rnn_tanh": "h", "rnn_relu": "h", "gru": "rzn", "lstm": "ifgo"}
_LAYERS = {getattr(torch, kind): kind for kind in _GATES}
_CELLS = {getattr(torch, f"{kind}_cell"): kind for kind in _GATES}
_PACKING = (torch._pack_padded_sequence, torch._pad_packed_sequence)
_SQUEEZES = (torch.squeeze, torch.Tensor.squeeze)

torch.library.define(
    "tvm_rnn::recurrent",
    "(Tensor x, Tensor[] states, Tensor[] weights, str kind, bool biased, bool batch_first) -> Tensor[]",
)
OPERATOR = torch.ops.tvm_rnn.recurrent.default


@torch.library.register_fake("tvm_rnn::recurrent")
def _result_shapes(x: torch.Tensor, states: list[torch.Tensor], *_: Any) -> list[torch.Tensor]:
    directions, _batch, width = states[0].shape
    return [x.new_empty(*x.shape[:2], directions * width), *(x.new_empty(state.shape) for state in states)]


def layer(weights: Sequence[np.ndarray], directions: int, kind: str, biased: bool, batch_first: bool) -> Recurrent:
    count = len(weights) // directions

    def cell(weight_ih: np.ndarray, weight_hh: np.ndarray, *rest: np.ndarray) -> cells.Cell:
        bias_ih, bias_hh, *projection = rest if biased else (None, None, *rest)
        product = conventions.in_our_order(_GATES[kind], weight_ih, bias_ih)
        hidden = conventions.in_our_order(_GATES[kind], weight_hh, bias_hh)
        if kind == "lstm":
            return cells.LSTMCell(product, hidden, projection=Linear(rest[-1]) if projection else None)
        if kind == "gru":
            return cells.GRUCell(product, hidden)
        return cells.RNNCell(product, hidden, activation=Activation(kind.removeprefix("rnn_")))

    axes = "bt" if batch_first else "tb"
    each = tuple(cell(*weights[start : start + count]) for start in range(0, len(weights), count))
    return Recurrent(each, (False, True)[:directions], axes, f"{axes}d")


class CellCounter(TorchFunctionMode):
    """Notices a cell that is stepped by a Python loop. Such steps are not layers with a state each."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[int] = Counter()

    @property
    def repeated(self) -> bool:
        return any(count > 1 for count in self.calls.values())

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PACKING:
            raise Error("packed sequences are unsupported: pass a padded tensor")
        if func in _CELLS:
            self.calls[id(args[3])] += 1
        return func(*args, **(kwargs or {}))


class WholeLayers(TorchFunctionMode):
    """Replaces the functions behind nn.RNN, nn.GRU, nn.LSTM and, if asked, their cells."""

    def __init__(self, cells: bool) -> None:
        super().__init__()
        self.cells = cells

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LAYERS:
            return _stack(_LAYERS[func], *args, **kwargs)
        if func in _CELLS and self.cells:
            return _step(_CELLS[func], *args, **kwargs)
        if func is torch.nn.functional.max_pool1d:
            return substitutes.max_pool1d(*args, **kwargs)
        if func in _SQUEEZES:
            _fix_squeezed_sizes(*args, **kwargs)
        return func(*args, **kwargs)


def _fix_squeezed_sizes(x: torch.Tensor, dim: Any = None) -> None:
    """An axis that the example loses must have size 1 in every call, or the rank would vary."""
    for axis in range(x.ndim) if dim is None else np.atleast_1d(dim).tolist():
        if x.ndim and optimization_hint(x.shape[axis]) == 1:
            torch._check(x.shape[axis] == 1)


def _states(x: torch.Tensor, batch: Any, state: Any, weights: Sequence[torch.Tensor], kind: str) -> list[torch.Tensor]:
    """Tells export which sizes the weights fix, and which are equal."""
    states = list(state) if kind == "lstm" else [state]
    torch._check(x.shape[-1] == weights[0].shape[1])
    for tensor, width in zip(states, (weights[1].shape[1], len(weights[1]) // 4), strict=False):
        torch._check(tensor.shape[-1] == width)
        torch._check(tensor.shape[-2] == batch)
    return states


def _stack(
    kind: str,
    x: torch.Tensor,
    state: Any,
    weights: Sequence[torch.Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    states, finals = _states(x, x.shape[0 if batch_first else 1], state, weights, kind), []
    directions, count = 2 if bidirectional else 1, len(weights) // layers
    for index in range(layers):
        initial = [tensor[index * directions : (index + 1) * directions] for tensor in states]
        x, *final = OPERATOR(x, initial, weights[index * count : (index + 1) * count], kind, biased, batch_first)
        finals.append(final)
    return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _step(kind: str, x: torch.Tensor, state: Any, *parameters: torch.Tensor | None) -> Any:
    weights = [tensor for tensor in parameters if tensor is not None]
    states = [tensor[None] for tensor in _states(x, x.shape[0], state, weights, kind)]
    _, *finals = OPERATOR(x[None], states, weights, kind, len(weights) == 4, False)
    return tuple(final.squeeze(0) for final in finals) if kind == "lstm" else finals[0].squeeze(0)
