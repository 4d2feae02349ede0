"""Times the suite, other sizes and whole models beside ONNX Runtime, ncnn and PyTorch, on this machine."""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import tvm_rnn
from benchmarks import runners
from benchmarks.limits import Limits
from benchmarks.suite import SUITE, Row, other_sizes
from benchmarks.timing import interleaved, print_table, summary
from tvm_rnn import layers, targets

PEERS = "ONNX Runtime", "ncnn", "PyTorch"
MODELS = "dtln/model_1.onnx", "dtln/model_2.onnx", "gtcrn/gtcrn.onnx", "silero_vad/silero_vad_16k_sequence.onnx"


def torch_weights(row: Row) -> dict[str, np.ndarray]:
    w, r, b = row.weights().values()
    arrays = (
        row.in_order(array, {"GRU": "rzn", "LSTM": "ifgo"}[row.cell]) for array in (w, r, *np.split(b, 2, axis=1))
    )
    return dict(zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), arrays, strict=True))


def pytorch(row: Row) -> runners.Runner:
    module = getattr(torch.nn, row.cell)(row.inputs, row.units, bidirectional=row.directions == 2).eval()
    suffixes = ["", "_reverse"][: row.directions]
    module.load_state_dict(
        {f"{name}_l0{s}": torch.tensor(a[d]) for name, a in torch_weights(row).items() for d, s in enumerate(suffixes)}
    )
    x, *state = map(torch.tensor, row.feeds().values())
    return lambda: module(x, state if row.cell == "LSTM" else state[0])


def checked_runners(row: Row, folder: Path) -> dict[str, runners.Runner]:
    feeds, source = row.feeds(), row.write_onnx(folder)
    found = {
        "tvm_rnn": runners.ours(tvm_rnn.build(tvm_rnn.read(source), folder / "row.so"), feeds),
        "ONNX Runtime": runners.onnx_runtime(source, feeds),
    }
    y, final, *_ = found["ONNX Runtime"]()
    np.testing.assert_allclose(found["tvm_rnn"]()["y"], y, atol=1e-5)
    if not row.reset_before:  # which the others lack
        found |= {"ncnn": runners.ncnn(row.write_ncnn(folder), feeds), "PyTorch": pytorch(row)}
        np.testing.assert_allclose(
            np.stack([outputs[1] for outputs in found["ncnn"]()], 1).reshape(final.shape), final, atol=1e-4
        )
        np.testing.assert_allclose(found["PyTorch"]()[0], y.swapaxes(1, 2).reshape(row.steps, row.batch, -1), atol=1e-4)
    return found


def time_rows(rows: list[Row], folder: Path) -> dict[str, float]:
    limits, ratios = Limits(folder), {}

    def lines() -> Iterator[list[object]]:
        for row in rows:
            times = interleaved(checked_runners(row, folder) | limits.probes(row))
            ratios[row.name] = min(times[peer] for peer in PEERS if peer in times) / times["tvm_rnn"]
            least, bound = limits.least(row, times)
            yield [
                row.name,
                *map(times.get, ("tvm_rnn", *PEERS)),
                f"{ratios[row.name]:.2f}x",
                f"{least / times['tvm_rnn']:.0%} of {bound}",
            ]

    print_table(["Row", "tvm_rnn (us)", *PEERS, "Lead", "Share of limit"], lines())
    print(f"\n{summary(list(ratios.values()))}")
    return ratios


def time_layers(rows: list[Row], folder: Path) -> Iterator[list[object]]:
    """Built from `layers`, with the length and the batch left free."""
    for row in rows:
        layer = getattr(layers, row.cell)(**{name: array[0] for name, array in torch_weights(row).items()})
        pair = (
            runners.ours(tvm_rnn.build(layer, folder / "row.so"), row.feeds()),
            runners.onnx_runtime(row.write_onnx(folder), row.feeds()),
        )
        np.testing.assert_allclose(pair[0]()["y"], pair[1]()[0][:, 0], atol=1e-5)
        ours, theirs = interleaved(dict(zip("ab", pair, strict=True))).values()
        yield [row.name, ours, theirs, f"{theirs / ours:.2f}x"]


def time_threads(rows: list[Row], folder: Path) -> Iterator[list[object]]:
    for row in rows:
        model = tvm_rnn.read(row.write_onnx(folder))
        pair = {str(n): runners.ours(tvm_rnn.build(model, folder / "row.so", threads=n), row.feeds()) for n in (1, 2)}
        np.testing.assert_allclose(pair["2"]()["y"], pair["1"]()["y"], atol=1e-6)
        one, two = interleaved(pair).values()
        yield [row.name, one, two, f"{one / two:.2f}x"]


def time_models(models: Path, folder: Path) -> Iterator[list[object]]:
    for name in MODELS:
        start = time.perf_counter()
        library = tvm_rnn.build(model := tvm_rnn.read(models / name), folder / "model.so")
        seconds, rng = time.perf_counter() - start, np.random.default_rng(0)
        feeds = {
            key: rng.random([dim if isinstance(dim, int) else 16 for dim in shape], "f4")
            for key, shape in model.input_shapes().items()
        }
        pair = {"ours": runners.ours(library, feeds), "theirs": runners.onnx_runtime(models / name, feeds)}
        for found, expected in zip(pair["ours"]().values(), pair["theirs"](), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)
        ours, theirs = interleaved(pair).values()
        yield [name, ours, theirs, f"{theirs / ours:.2f}x", seconds]


def draw(ratios: dict[str, float], path: str) -> None:
    from tvm_rnn.cli.report import chart

    with chart(path, "", "speed relative to the fastest peer") as axes:
        axes.bar_label(
            axes.bar(list(ratios), list(ratios.values()), label=f"tvm_rnn, timed on {targets.resolve('host').core}"),
            fmt="%.1fx",
        )
        axes.axhline(1, color="black", linewidth=1, label="the fastest of ONNX Runtime, ncnn and PyTorch")


def main() -> None:
    parts = "suite", "other", "layers", "threads", "models"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rows", nargs="+", help="only these rows of the suite")
    parser.add_argument("--seed", type=int, default=0, help="of the other sizes")
    parser.add_argument("--chart", help="an image to draw the suite in")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = [row for row in SUITE if not options.rows or row.name in options.rows]
    print(targets.resolve("host"))
    with tempfile.TemporaryDirectory() as temporary, torch.inference_mode():
        folder = Path(temporary)
        if "suite" in options.parts:
            ratios = time_rows(rows, folder)
            if options.chart:
                draw(ratios, options.chart)
        if "other" in options.parts:
            time_rows(other_sizes(options.seed), folder)
        if "layers" in options.parts:
            chosen = [row for row in rows if row.name in ("gru128", "g2p")]
            print_table(["Row", "From layers (us)", "ONNX Runtime", "Lead"], time_layers(chosen, folder))
        if "models" in options.parts and (models := os.environ.get("TVM_RNN_MODELS")):
            print_table(
                ["Model", "tvm_rnn (us)", "ONNX Runtime", "Lead", "Build (s)"], time_models(Path(models), folder)
            )
        if "threads" in options.parts:  # last, as the idle pool spins for a while
            print_table(["Row", "One thread (us)", "Two", "Gain"], time_threads(rows, folder))


if __name__ == "__main__":
    main()
