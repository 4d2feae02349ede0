"""Readers of model files and PyTorch modules. Each ends in a `Model`, and imports its framework only when used."""

from importlib import import_module
from os import PathLike
from typing import Any

from tvm_rnn.errors import mismatch, one_of
from tvm_rnn.files import MODEL_SUFFIXES, as_path
from tvm_rnn.model.source import Model, in_turn


def read(path: str | PathLike[str]) -> Model:
    """Reads an .onnx or .tflite file, or an ncnn .param file with the .bin beside it."""
    file = as_path("path", path)
    if file.suffix.lower() not in MODEL_SUFFIXES:
        raise mismatch(f"the extension of {file}", one_of(MODEL_SUFFIXES), repr(file.suffix))
    with in_turn():
        model: Model = import_module(f"{__name__}.{MODEL_SUFFIXES[file.suffix.lower()]}").read(file)
    return model


def from_torch(module: Any, example_inputs: Any) -> Model:
    """Takes a `torch.nn.Module`, and a tuple of arguments that it can be called with."""
    with in_turn():
        model: Model = import_module(f"{__name__}.torch").from_torch(module, example_inputs)
    return model
