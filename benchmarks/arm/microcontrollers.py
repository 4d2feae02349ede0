"""Counts the instructions, flash and RAM of our untuned archives for Cortex-M. Instructions are not cycles."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import tvm_rnn
from benchmarks.host.timing import print_table
from examples.denoisers.dtln import DTLN
from examples.denoisers.gtcrn import GTCRN
from tvm_rnn import layers
from tvm_rnn.cli.timing import measured
from tvm_rnn.model.source import Model
from tvm_rnn.runtime import library

CORES = "cortex-m55", "cortex-m7", "cortex-m4"


class Cost(NamedTuple):
    instructions: int  # of one call
    flash: int
    ram: int


# One step of arm_lstm_unidirectional_s8 in github.com/ARM-software/CMSIS-NN at 99f736a, by core and units, from the
# build of 90 that executed the fewest instructions. docs/performance.md has the method.
CMSIS_NN = {
    ("cortex-m55", 32): Cost(9_469, 13_290, 752),
    ("cortex-m55", 128): Cost(49_375, 139_242, 1_424),
    ("cortex-m7", 32): Cost(30_482, 15_562, 788),
    ("cortex-m7", 128): Cost(290_756, 141_514, 1_460),
    ("cortex-m4", 32): Cost(30_622, 15_366, 796),
    ("cortex-m4", 128): Cost(291_224, 141_318, 1_468),
}


def cost(model: Model, core: str, folder: Path, **options: Any) -> Cost:
    path = tvm_rnn.build(model, folder / "net.a", core, **options)
    memory, report = library.read(path).manifest["memory"], measured(path, None, {}, None, f"emulator:{core}", None)
    return Cost(report.data["instructions"], memory["flash"], memory["ram"])


def step(kind: type, gates: int, units: int, core: str, precision: str, folder: Path) -> Cost:
    """Of a layer with as many inputs as units, in a stream."""
    rng = np.random.default_rng(0)
    weights = rng.normal(scale=units**-0.5, size=(2, gates * units, units))
    model, shapes = kind(*weights, rng.normal(size=gates * units)), {"x": (1, 1, units)}
    return cost(model, core, folder, precision=precision, shapes=shapes, stream={"x": 0}, outputs=["y"])


def gru_per_multiply_add(core: str, precision: str, folder: Path) -> float:
    return step(layers.GRU, 3, 128, core, precision, folder).instructions / (2 * 3 * 128 * 128)


def lstm_rows(folder: Path) -> Iterator[list[str]]:
    for (core, units), theirs in CMSIS_NN.items():
        ours = step(layers.LSTM, 4, units, core, "int8", folder)
        pairs = (f"{own:,} / {other:,}" for own, other in zip(ours, theirs, strict=True))
        yield [core, str(units), f"{theirs.instructions / ours.instructions:.2f}x", *pairs]


def public_models(folder: Path) -> Iterator[tuple[str, Model, dict[str, Any]]]:
    for name, module, hop in ("GTCRN", GTCRN, 256), ("DTLN", DTLN, 128):
        model = tvm_rnn.from_torch(module(folder / name.lower()), (torch.zeros(16000),))
        yield f"{name}, {hop} samples", model, {"stream": {"noisy": 0}, "shapes": {"noisy": (hop,)}}
    silero = tvm_rnn.read(folder / "silero_vad/silero_vad_16k_sequence.onnx")
    yield "Silero, 512 samples", silero, {"shapes": {"input": (1, 576)}}
    yield "MNIST LSTM, int8, one image", tvm_rnn.read(folder / "tflite_micro/trained_lstm_int8.tflite"), {}
    yield "A2-Lite, 64 samples", tvm_rnn.read(folder / "nam/A2.nam", size=0), {"shapes": {"x": (64, 1)}}


def public_rows(models: Path, folder: Path) -> Iterator[list[str]]:
    for name, model, options in public_models(models):
        for core in CORES[:2]:
            yield [name, core, *(f"{figure:,}" for figure in cost(model, core, folder, **options))]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, precisions = Path(name), ("fp32", "fp16", "int8")
        rows = ([core, *(f"{gru_per_multiply_add(core, p, folder):.2f}" for p in precisions)] for core in CORES)
        print_table(["Instructions for each multiply-add", *precisions], rows)
        heading = [
            "Core",
            "Units",
            "Lead",
            *(f"{thing}, ours / CMSIS-NN" for thing in ("Instructions", "Flash", "RAM")),
        ]
        print_table(heading, lstm_rows(folder))
        if models := os.environ.get("TVM_RNN_MODELS"):
            print_table(["One call", "Core", "Instructions", "Flash", "RAM"], public_rows(Path(models), folder))


if __name__ == "__main__":
    main()
