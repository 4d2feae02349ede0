"""ONNX files."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # `verify` imports ONNX Runtime

from tvm_rnn.frontends.onnx.model import read

__all__ = ["read"]
