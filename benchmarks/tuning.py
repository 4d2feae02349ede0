"""The rate of trials on this machine, and what tuning gains on three sizes outside the suite."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import tvm_rnn
from benchmarks import runners
from benchmarks.suite import Row
from benchmarks.timing import interleaved, print_table

ROWS = [
    Row("GRU 40 to 72, 30 steps", "GRU", 40, 72, 30),
    Row("LSTM 80 to 160, 20 steps of 3", "LSTM", 80, 160, 20, batch=3),
    Row("LSTM 4 to 12, 200 steps", "LSTM", 4, 12, 200),
]


def measure(seconds: float, folder: Path) -> Iterator[list[object]]:
    for row in ROWS:
        model, log = tvm_rnn.read(row.write_onnx(folder)), folder / row.name
        default = runners.ours(tvm_rnn.build(model, folder / "default.so"), row.feeds())
        start = time.monotonic()
        (kernel,) = tvm_rnn.tune(model, seconds=seconds, log=log)
        rate = 60 * len(kernel["trials"]) / (time.monotonic() - start)
        tuned = runners.ours(tvm_rnn.build(model, folder / "tuned.so", log=log), row.feeds())
        before, after = interleaved({"default": default, "tuned": tuned}, 200).values()
        yield [row.name, round(rate), before, after, f"{before / after:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    with tempfile.TemporaryDirectory() as folder:
        lines = list(measure(parser.parse_args().seconds, Path(folder)))
    print_table(["Layer", "Trials a minute", "Default (us)", "Tuned", "Gain"], lines)


if __name__ == "__main__":
    main()
