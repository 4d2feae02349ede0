"""The options that `build` and `tune` share, checked once."""

import itertools
import reprlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvm_rnn.errors import Error, mismatch
from tvm_rnn.model.graph import Axes, Shapes
from tvm_rnn.schedules.weights.formats import FORMATS, PRECISIONS
from tvm_rnn.support import arguments, limits
from tvm_rnn.target import targets
from tvm_rnn.target.description import Target
from tvm_rnn.target.platforms import SYSTEMS

MOST_THREADS = 64


@dataclass(frozen=True)
class Options:
    target: Target  # the most capable
    precision: str | None = None  # as the model stores its weights
    threads: int = 1
    shapes: Shapes = field(default_factory=dict)
    outputs: list[str] | None = None
    keep_fp32: list[str] = field(default_factory=list)
    values: Mapping[str, Any] = field(default_factory=dict)  # as given: their types are the model's to say
    stream: Axes = field(default_factory=dict)
    carry: Mapping[str, str] = field(default_factory=dict)
    any_chunk: bool = False
    swappable: bool = False
    precisions: Mapping[str, str] | None = None  # each layer's, which `auto` stands for
    for_old_key: bool = False  # the program is only to find a choice of precisions in an older log
    fallbacks: Sequence[Target] = ()  # for the library's other variants, in the order that they are tried

    @property
    def suffix(self) -> str:
        """Of a library that a device can run."""
        return ".a" if self.target.is_bare else ".so"

    @property
    def notes(self) -> list[str]:
        """For the command's report."""
        return [
            f"{core} runs the code for {target.core}, as they have the same instructions"
            for target in (self.target, *self.fallbacks)
            for core in target.also_for
        ]


def checked_options(
    target: Target | Sequence[Target],
    precision: Any,
    threads: Any,
    shapes: Any,
    outputs: Any = None,
    keep_fp32: Any = None,
    values: Any = None,
    stream: Any = None,
    carry: Any = None,
    any_chunk: Any = False,
    swappable: Any = False,
) -> Options:
    if not _is_count(threads := arguments.scalar(threads), MOST_THREADS):
        raise mismatch("threads", f"a whole number from 1 to {MOST_THREADS}", repr(threads))
    precision = None if precision is None else arguments.option("precision", precision, (*PRECISIONS, "auto"))
    lead, *fallbacks = variants = [target] if isinstance(target, Target) else target
    check_formats(variants, [precision])
    outputs = _names("outputs", outputs)
    if outputs == []:
        raise mismatch("outputs", "at least one name", "none")
    shapes, keep_fp32 = _shapes(shapes), _names("keep_fp32", keep_fp32) or []
    if carry is not None and not isinstance(carry, Mapping):
        raise mismatch("carry", "a dict from output names to input names", type(carry).__name__)
    if not isinstance(any_chunk := arguments.scalar(any_chunk), bool):
        raise mismatch("any_chunk", "True or False", repr(any_chunk))
    stream, values = _axes(stream), _values(values, shapes)
    return Options(
        lead,
        precision,
        threads,
        shapes,
        outputs,
        keep_fp32,
        values,
        stream,
        dict(carry or {}),
        any_chunk,
        arguments.flag("swappable", swappable),
        fallbacks=fallbacks,
    )


def check_formats(variants: Iterable[Target], precisions: Iterable[str]) -> None:
    """To drop a variant that cannot run one of them would fail a processor that was named."""
    for target, precision in itertools.product(variants, precisions):
        if precision in FORMATS and (lacking := target.lacks_for(FORMATS[precision])):
            others = " or ".join(name for name, format in FORMATS.items() if not target.lacks_for(format))
            raise Error(
                f"{precision} needs {lacking.extension.upper()}, which the target {target.core} lacks: "
                f"build for {lacking.plainest} or later only, or with the precision {others}"
            )


def choose_targets(target: Any, device: str | None, os: Any = None, cluster: str | None = None) -> list[Target]:
    """The given targets, or else the device's, which is then announced. Likewise their system."""
    os = None if os is None else arguments.option("os", os.lower() if isinstance(os, str) else os, SYSTEMS)
    if device is not None and not isinstance(device, str):
        raise mismatch("device", "a string such as local or emulator", repr(device))
    if device is None or device == "local":
        if target is None and os not in (None, "linux"):
            return targets.usual("aarch64", os)
        return targets.variants("host" if target is None else target, os)
    from tvm_rnn import devices

    if target is not None:  # a named target needs no board at hand, so only the address can tell the system
        return targets.variants(target, os or ("android" if devices.parse_device(device).kind == "adb" else None))
    with closing(devices.connect(device, cluster)) as session:
        detected = targets.of_device(session.core, session.cpu, os or session.os)
    system = "" if detected.is_bare else f" ({detected.os})"
    print(f"target: {detected.core}{system}, detected on {device}", file=sys.stderr)
    return [detected]


def choose_target(target: Any, device: str | None, os: Any = None, cluster: str | None = None) -> Target:
    """The one to tune for. An Android ABI stands for its plainest variant."""
    if isinstance(target, list | tuple) and len(target) > 1:
        raise mismatch("the target to tune for", "one, as each core is tuned on its own device", f"{len(target)}")
    return choose_targets(target, device, os, cluster)[-1]


def _is_count(value: Any, most: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 1 <= value <= most


def _axes(stream: Any) -> Axes:
    axes = {name: arguments.scalar(axis) for name, axis in stream.items()} if isinstance(stream, Mapping) else {}
    if (stream is not None and not isinstance(stream, Mapping)) or any(type(axis) is not int for axis in axes.values()):
        raise mismatch("stream", 'a dict from input names to their time axes, such as {"x": 1}', repr(stream))
    return axes


def _shapes(shapes: Any) -> Shapes:
    if shapes is not None and not isinstance(shapes, Mapping):
        raise mismatch("shapes", "a dict from input names to shapes", type(shapes).__name__)
    checked = {}
    for name, shape in (shapes or {}).items():
        checked[name] = tuple(map(arguments.scalar, shape)) if np.iterable(shape) else (None,)
        if not all(_is_count(size, limits.TENSOR_ELEMENTS) for size in checked[name]):
            raise mismatch(
                f"the shape of {name!r} in shapes", f"whole numbers from 1 to {limits.TENSOR_ELEMENTS:,}", repr(shape)
            )
    return checked


def _values(values: Any, shapes: Shapes) -> dict[str, Any]:
    if values is not None and not isinstance(values, Mapping):
        raise mismatch("values", "a dict from input names to numbers or arrays", type(values).__name__)
    for name, value in (values or {}).items():
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf" or not array.size:
            raise mismatch(f"the value of {name!r} in values", "a number or an array of numbers", reprlib.repr(value))
        if array.ndim and shapes.get(name, array.shape) != array.shape:
            raise mismatch(f"the shape of {name!r} in values", f"{list(shapes[name])} as in shapes", list(array.shape))
    return dict(values or {})


def _names(argument: str, names: Any) -> list[str] | None:
    names = arguments.scalar(names)
    if names is not None and not np.iterable(names):
        raise mismatch(argument, "a list of names", type(names).__name__)
    return None if names is None else [names] if isinstance(names, str) else [str(name) for name in names]
