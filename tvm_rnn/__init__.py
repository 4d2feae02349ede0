"""Compile recurrent networks with Apache TVM, and run them here or on an ARM device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tvm_rnn.errors import Error

if TYPE_CHECKING:
    import tvm_rnn.compat as compat
    import tvm_rnn.layers as layers
    from tvm_rnn.compiler.pipeline import build
    from tvm_rnn.frontends import from_torch, read
    from tvm_rnn.layers import Sequential
    from tvm_rnn.loading import load
    from tvm_rnn.tuning import tune

__version__ = "0.1.0"
__all__ = ["Error", "Sequential", "build", "compat", "from_torch", "layers", "load", "read", "tune"]

# Imported on first use, so that a board with only NumPy and tvm_ffi can load and run.
_HOMES = {
    "Sequential": "layers",
    "build": "compiler.pipeline",
    "from_torch": "frontends",
    "load": "loading",
    "read": "frontends",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "layers"):
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
