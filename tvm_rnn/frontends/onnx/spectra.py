"""ONNX's Fourier transforms. Its windows need no converters, as the importer works out nodes of constants."""

from collections.abc import Callable

from tvm_rnn.frontends.onnx.node import OnnxNode
from tvm_rnn.model import shaping, spectra
from tvm_rnn.model.tensor import Tensor


def _dft(node: OnnxNode) -> Tensor:
    (axis,) = [node.get("axis", 1)] if node.opset < 20 else node.numbers(2, "axis") or [-2]
    (length,) = node.sizes(1, "dft_length") or [None]
    return spectra.dft(node[0], axis, length, bool(node.get("inverse")), bool(node.get("onesided")))


def _stft(node: OnnxNode) -> Tensor:
    x = shaping.unsqueeze(node[0], [2]) if node[0].ndim == 2 else node[0]  # as PyTorch exports a real signal
    (length,) = node.sizes(3, "frame_length") or [node[2].shape[0] if node[2] else x.shape[-2]]
    (step,) = node.sizes(1, "frame_step")
    return spectra.stft(x, step, length, node[2], bool(node.get("onesided", 1)))


CONVERTERS: dict[str, Callable[[OnnxNode], Tensor]] = {"DFT": _dft, "STFT": _stft}
