"""The fused operators that scripted attention takes as its fast path, in ordinary ones."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # the kind of mask that has a row for each of the batch


def multi_head(*args: Any) -> tuple[Tensor, Tensor | None]:
    *sources, width, heads, weight, bias, out_weight, out_bias, mask, needs_weights, is_averaged, mask_kind = args
    query, key, value = (
        functional.linear(*parts).unflatten(2, (heads, width // heads)).transpose(1, 2)
        for parts in zip(sources, weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = query @ key.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_kind == _KEY_PADDING else mask).bool(), -torch.inf)
    shares = scores.softmax(3)
    y = functional.linear((shares @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (shares.mean(1) if is_averaged else shares) if needs_weights else None


def encoder_layer(x: Tensor, *args: Any) -> Tensor:
    *own, is_gelu, is_norm_first, epsilon, scale_1, shift_1, scale_2, shift_2, w_1, b_1, w_2, b_2, mask, kind = args
    activation = functional.gelu if is_gelu else functional.relu
    for block, scale, shift in (
        (lambda v: multi_head(v, v, v, *own, mask, False, False, kind)[0], scale_1, shift_1),
        (lambda v: functional.linear(activation(functional.linear(v, w_1, b_1)), w_2, b_2), scale_2, shift_2),
    ):
        norm = scale.shape, scale, shift, epsilon
        x = x + block(functional.layer_norm(x, *norm)) if is_norm_first else functional.layer_norm(x + block(x), *norm)
    return x
