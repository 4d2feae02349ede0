"""ONNX operators."""

from collections.abc import Callable
from typing import Any

CONVERTERS: dict[str, Callable[..., Any]] = {}
