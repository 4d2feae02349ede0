"""Runs a model in ncnn itself."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tvm_rnn.errors import Error
from tvm_rnn.frontends.ncnn import param


def run(
    layers: Sequence[param.Layer], data: bytes, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]
) -> dict[str, np.ndarray]:
    ncnn = import_module("ncnn")
    net = ncnn.Net()
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
        setattr(net.opt, f"use_{option}", False)
    net.opt.num_threads = 1
    with TemporaryDirectory() as folder:  # ncnn reads neither a byte-order mark nor every path
        text, binary = Path(folder, "model.param"), Path(folder, "model.bin")
        text.write_text(param.text(layers), encoding="utf-8")
        binary.write_bytes(data)
        if net.load_param(str(text)) or net.load_model(str(binary)):
            raise Error("ncnn cannot load the model")
    arrays, results = {name: _as_ncnn_reads(array) for name, array in inputs.items()}, {}
    with net.create_extractor() as extractor:
        for name, array in arrays.items():
            extractor.input(name, ncnn.Mat(array).clone())
        for name in outputs:
            status, blob = extractor.extract(name)
            if status:
                raise Error(f"ncnn cannot compute {name!r}: its status is {status}")
            results[name] = np.array(blob)
    return results


def _as_ncnn_reads(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f":
        return np.ascontiguousarray(array, np.float32)
    return np.ascontiguousarray(array.astype(np.float64).clip(0, 2**31 - 1), np.int32)
