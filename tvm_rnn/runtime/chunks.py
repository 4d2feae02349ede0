"""Feeds a whole sequence to the stream of a library that was built with `stream`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tvm_rnn.errors import mismatch
from tvm_rnn.runtime.inputs import state_inputs
from tvm_rnn.runtime.stream import Stream

Arrays = dict[str, np.ndarray]


def cut(manifest: Mapping[str, Any], whole: Arrays) -> Iterator[Arrays]:
    """Into chunks of the length that the library fixes, or else of a few strides. Any left over are dropped."""
    axes, stride = manifest["stream"]["inputs"], manifest["stream"]["stride"]
    first, axis = next(iter(axes.items()))
    length, fixed = whole[first].shape[axis], next(s["shape"][axis] for s in manifest["inputs"] if s["name"] == first)
    least, start = fixed if isinstance(fixed, int) else stride, 0
    if length < least:
        raise mismatch(f"the frames of {first!r}", f"at least {least}", length)
    while start + least <= length:
        end = start + (
            least if isinstance(fixed, int) else min(1 + start // least % 5, (length - start) // least) * least
        )
        places = {
            name: range(*(at * whole[name].shape[own] // length for at in (start, end))) for name, own in axes.items()
        }
        yield whole | {name: whole[name].take(places[name], own) for name, own in axes.items()}
        start, whole = end, {name: x for name, x in whole.items() if name not in state_inputs(manifest)}


def streamed(stream: Stream, manifest: Mapping[str, Any], whole: Arrays) -> Arrays:
    """The outputs' chunks joined, delays and all. An output with no time axis gives its last value."""
    results, lags = list(map(stream.run, cut(manifest, whole))), manifest["stream"]["outputs"]
    return {
        name: results[-1][name] if lag["axis"] is None else np.concatenate([y[name] for y in results], lag["axis"])
        for name, lag in lags.items()
    }
