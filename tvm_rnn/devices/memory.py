"""Tensors on a device."""

from typing import Any

import numpy as np
import tvm

from tvm_rnn.devices.link import Handle, Link


class RemoteMemory:
    def __init__(self, link: Link, shape: tuple[int, ...], dtype: str) -> None:
        self._link, self.shape, self.dtype = link, tuple(map(int, shape)), str(dtype)
        self.handle: Handle = link.request(tvm.runtime.empty, self.shape, self.dtype, link.device)

    def __setitem__(self, everything: Any, source: Any) -> None:
        if 0 not in self.shape:
            origin = source.handle if isinstance(source, RemoteMemory) else source
            self._link.request(_fill, self.handle, origin)

    def copy(self) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return self._link.request(lambda tensor: tensor.numpy(), self.handle)


def _fill(tensor: Any, source: Any) -> None:
    tensor.copyfrom(source)  # its result, the tensor itself, needs no second handle
