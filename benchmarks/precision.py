"""Times fp16 and int8 beside our float32 and the peers' int8, with each one's error."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tvm_rnn
from benchmarks import runners
from benchmarks.suite import SUITE, Row
from benchmarks.timing import interleaved, print_table


def measure(row: Row, folder: Path) -> Iterator[list[object]]:
    from onnxruntime.quantization import quantize_dynamic

    source, feeds = row.write_onnx(folder), row.feeds()
    model = tvm_rnn.read(source)
    found = {
        p: runners.ours(tvm_rnn.build(model, folder / "row.so", precision=p), feeds) for p in ("fp32", "fp16", "int8")
    }
    outputs = {name: run()["y"] for name, run in found.items()}
    found["ncnn int8"] = runners.ncnn(row.write_ncnn(folder, int8=True), feeds)
    outputs["ncnn int8"] = found["ncnn int8"]()[0][0]
    if row.cell == "LSTM":  # ONNX Runtime has no int8 GRU
        quantize_dynamic(source, folder / "int8.onnx", per_channel=True)
        found["ONNX Runtime int8"] = runners.onnx_runtime(folder / "int8.onnx", feeds)
        outputs["ONNX Runtime int8"] = found["ONNX Runtime int8"]()[0]
    times = interleaved(found)
    for name, output in outputs.items():
        error = np.abs(output.ravel() - outputs["fp32"].ravel())
        yield [
            row.name,
            name,
            times[name],
            f"{times['fp32'] / times[name]:.2f}x",
            f"{error.mean():.1e}",
            f"{error.max():.1e}",
        ]


def main() -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        lines = (line for row in SUITE if row.name in ("nsnet2", "g2p", "large") for line in measure(row, Path(folder)))
        print_table(["Row", "Weights", "Time (us)", "Against our fp32", "Mean error", "Largest error"], lines)


if __name__ == "__main__":
    main()
