"""The Spectrogram layer, which pnnx writes for torch.stft and torchaudio."""

import numpy as np

from tvm_rnn.frontends.ncnn import blobs
from tvm_rnn.frontends.ncnn.param import Layer
from tvm_rnn.model import arithmetic, reducing, shaping, spectra
from tvm_rnn.model.tensor import Tensor


def _window(layer: Layer, length: int) -> np.ndarray:
    """A box, Hann or Hamming window, with the normalisation folded in."""
    count, level = layer.integer(3, length, low=1, high=length), (1, 0.5, 0.54)[layer.integer(4, high=2)]
    window = level - (1 - level) * np.cos(2 * np.pi * np.arange(count) / count)
    window = np.pad(window, ((length - count) // 2, (length - count + 1) // 2))
    with np.errstate(all="ignore"):
        return window / np.sqrt((1, length, window @ window)[layer.integer(7, high=2)])


def spectrogram(layer: Layer, x: Tensor) -> Tensor:
    """Gives [bins, frames], or [bins, frames, 2] if it is complex."""
    x, length = blobs.viewed(x, "w"), layer.integer(0, low=1, high=spectra.LONGEST)
    if layer.integer(5, 1, high=1):
        x = shaping.pad_along(x, 0, length // 2, length // 2, blobs.PAD_MODES[layer.integer(6, 2, high=2)])
    step, window = layer.integer(2, length // 4, low=1), x.graph.constant(_window(layer, length), "float32")
    y = spectra.stft(shaping.unsqueeze(x, [1]), step, length, window, bool(layer.integer(8, 1)))
    if power := layer.integer(1, high=2):
        y = reducing.total(y * y, [-1])
    return shaping.move_axis(arithmetic.sqrt(y) if power == 1 else y, 1, 0)
