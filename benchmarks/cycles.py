"""Estimates the aarch64 cycles of one call from Python: QEMU traces it, and llvm-mca simulates the trace."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tvm_rnn
from benchmarks import arm_python
from benchmarks.suite import SUITE, TRACED, Row
from benchmarks.timing import print_table, summary
from tvm_rnn.tuning import cycles

CORES = "cortex-a55", "cortex-a76"
PEER_CYCLES = Path(__file__).with_name("peer_cycles.json")
PEERS = {"ncnn": "ncnn", "onnx_runtime": "onnxruntime"}  # runners, and their packages
PACKAGES = ["numpy", "apache-tvm-ffi", "typing_extensions"]


def estimate(jobs: list[tuple[str, Path, Row, str]], folder: Path, qemu: str, packages: list[str]) -> list[float]:
    """Thousands of cycles for each (runner, file, row, core)."""
    for _, path, row, _ in jobs:
        np.savez(path.with_suffix(".npz"), **row.feeds())
    prefix, python, environment = arm_python.command(arm_python.root(packages), folder, qemu)
    program = [python, Path(__file__).with_name("traced.py"), *(f"{runner}:{path}" for runner, path, _, _ in jobs)]
    traces = cycles.trace(prefix, program, environment)
    with ThreadPoolExecutor(2) as pool:
        return [count / 1000 for count in pool.map(cycles.whole_trace_cycles, traces, [job[3] for job in jobs])]


def ours(rows: list[Row], folder: Path, core: str, precision: str, qemu: str) -> list[float]:
    jobs = []
    for row in rows:
        library = tvm_rnn.build(
            tvm_rnn.read(row.write_onnx(folder)), folder / f"{row.name}.so", core, precision=precision
        )
        jobs.append(("ours", library, row, core))
    return estimate(jobs, folder, qemu, PACKAGES)


def compare_with_peers(rows: list[Row], folder: Path, core: str, qemu: str, traced_peers: list[str]) -> None:
    peers = json.loads(PEER_CYCLES.read_text())[core]
    for runner in traced_peers:
        supported = [row for row in rows if not (runner == "ncnn" and row.reset_before)]
        jobs = [
            (runner, row.write_ncnn(folder) if runner == "ncnn" else row.write_onnx(folder), row, core)
            for row in supported
        ]
        peers[runner] = dict(
            zip((row.name for row in supported), estimate(jobs, folder, qemu, [*PACKAGES, PEERS[runner]]), strict=True)
        )
    lines, ratios = [], []
    for row, count in zip(rows, ours(rows, folder, core, "fp32", qemu), strict=True):
        theirs = [peers[runner].get(row.name) for runner in PEERS]
        ratios.append(min(filter(None, theirs)) / count)
        # The products alone, at two vector FMAs a cycle.
        floor = row.directions * row.steps * row.batch * len(row.order) * row.units * (row.inputs + row.units) / 8000
        lines.append([row.name, count, *theirs, f"{ratios[-1]:.2f}x", f"{floor / count:.0%}"])
    print_table(
        [f"Row, {core}", "tvm_rnn (thousands, estimated)", "ncnn", "ONNX Runtime", "Lead", "Share of FMA limit"], lines
    )
    print(f"\n{summary(ratios)}")


def compare_precisions(folder: Path, core: str, qemu: str) -> None:
    rows = [row._replace(steps=row.traced_steps or 2) for row in SUITE if row.name in ("nsnet2", "g2p", "large")]
    counts = zip(
        rows, *(ours(rows, folder, core, precision, qemu) for precision in ("fp32", "fp16", "int8")), strict=True
    )
    lines = ([row.name, a, b, f"{a / b:.2f}x", c, f"{a / c:.2f}x"] for row, a, b, c in counts)
    print_table([f"Row, {core}", "fp32 (thousands, estimated)", "fp16", "Gain", "int8", "Gain"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", nargs="+", choices=CORES, default=CORES)
    parser.add_argument("--rows", nargs="+")
    parser.add_argument(
        "--peers", nargs="+", choices=PEERS, default=[], help="trace these again instead of using peer_cycles.json"
    )
    parser.add_argument("--precisions", action="store_true", help="compare fp16 and int8 with our float32 instead")
    parser.add_argument("--qemu", default="qemu-aarch64", help="ONNX Runtime needs QEMU 10")
    options = parser.parse_args()
    rows = [row for row in TRACED if not options.rows or row.name in options.rows]
    with tempfile.TemporaryDirectory() as folder:
        for core in options.cores:
            if options.precisions:
                compare_precisions(Path(folder), core, options.qemu)
            else:
                compare_with_peers(rows, Path(folder), core, options.qemu, options.peers)


if __name__ == "__main__":
    main()
