"""From a model to one shared library and its header."""

from tvm_rnn.compiler.pipeline import build

__all__ = ["build"]
