"""The one exception that users are meant to catch."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any


class Error(Exception):
    """An expected failure. Its message names the thing, what was expected and what was found."""


def mismatch(thing: str, expected: object, found: object) -> Error:
    return Error(f"{thing}: expected {expected}, found {found}")


def one_of(names: Iterable[object]) -> str:
    return "one of " + ", ".join(map(str, names))


def shape_text(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def optional_module(name: str, extra: str) -> Any:
    """Imports a module that only one of the package's extras installs."""
    try:
        return import_module(name)
    except ImportError as error:
        raise Error(f"{name} is not installed: install tvm-rnn with its [{extra}] extra") from error
