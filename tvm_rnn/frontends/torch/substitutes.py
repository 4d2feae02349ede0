"""Operators that Relax lacks or takes only with fixed sizes, in terms of others."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

aten = torch.ops.aten
Axes = Sequence[int] | None


def _variance(x: torch.Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    axes = list(dim or range(x.ndim))
    deviation, count = x - x.mean(axes, keepdim=True), math.prod(x.shape[axis] for axis in axes)
    divisor = x.new_full((), count) - (1 if correction is None else correction)
    return (deviation * deviation).sum(axes, keepdim) / divisor.clamp(min=0)


def _norm(x: torch.Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if ord not in (1, 2) or dtype:
        return NotImplemented
    return x.abs().sum(dim, keepdim) if ord == 1 else (x * x).sum(dim, keepdim).sqrt()


def _global_average(x: torch.Tensor, size: Sequence[int]) -> Any:
    return x.mean(list(range(-len(size), 0)), keepdim=True) if set(size) == {1} else NotImplemented


def _group_norm(
    x: torch.Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> torch.Tensor:
    grouped, per_channel = x.reshape(x.shape[0], groups, -1), [-1, *[1] * (x.ndim - 2)]
    deviation = grouped - grouped.mean(-1, keepdim=True)
    y = (deviation * ((deviation * deviation).mean(-1, keepdim=True) + eps).rsqrt()).reshape(x.shape)
    y = y if weight is None else y * weight.reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)


def _expm1(x: torch.Tensor) -> torch.Tensor:
    """exp(x) - 1 would cancel near zero."""
    return (x / 2).tanh() * (x.exp() + 1)


def _elu(x: torch.Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> torch.Tensor:
    """Relax ignores both scales, which SELU uses."""
    return scale * torch.where(x > 0, x, alpha * ((x * input_scale).exp() - 1))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.adaptive_avg_pool1d.default: _global_average,
    aten.adaptive_avg_pool2d.default: _global_average,
    aten.elu.default: _elu,
    aten.expm1.default: _expm1,
    aten.group_norm.default: _group_norm,
    aten.linalg_vector_norm.default: _norm,
    aten.max.default: lambda x: x.amax(),
    aten.min.default: lambda x: x.amin(),
    aten.max.dim: lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
    aten.min.dim: lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
    aten.var.correction: _variance,
}


def max_pool1d(
    x: torch.Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **options: Any
) -> torch.Tensor:
    """PyTorch's own would fix the length while it is traced."""
    given = (kernel_size, 1), (stride or kernel_size, 1), (padding, 0), (dilation, 1)
    pairs = [(first, value if isinstance(value, int) else value[0]) for value, first in given]
    return functional.max_pool2d(x.unsqueeze(-2), *pairs, **options).squeeze(-2)
