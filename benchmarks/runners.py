"""Each runtime as a function of no arguments, on one thread, through its own Python API.

This file also runs under an aarch64 Python, so it imports each runtime only when asked.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Feeds = dict[str, np.ndarray]
Runner = Callable[[], Any]


def ours(path: Path, feeds: Feeds) -> Runner:
    import tvm_rnn

    run = tvm_rnn.load(path).run
    return lambda: run(feeds)


def onnx_runtime(path: Path, feeds: Feeds) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = 1, 1, 3
    run = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run
    return lambda: run(None, feeds)


def ncnn(path: Path, feeds: Feeds) -> Runner:
    """ncnn has no batches, so it takes one sequence after another."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    net.load_param(str(path))
    net.load_model(str(path.with_suffix(".bin")))
    sequences = [{name: array[:, row].copy() for name, array in feeds.items()} for row in range(feeds["x"].shape[1])]
    outputs = ["y", "h_n", "c_n"][: len(feeds)]

    def run_one(sequence: Feeds) -> list[np.ndarray]:
        extractor = net.create_extractor()
        for name, array in sequence.items():
            extractor.input(name, ncnn.Mat(array))
        return [np.array(extractor.extract(name)[1]) for name in outputs]

    return lambda: [run_one(sequence) for sequence in sequences]
