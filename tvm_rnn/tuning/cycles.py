"""Estimates aarch64 cycles without a board: QEMU says which instructions run, and llvm-mca what they cost.

llvm-mca models pipelines, not caches, so the estimates know nothing of memory bandwidth.
"""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_rnn import devices, toolchain
from tvm_rnn.errors import Error
from tvm_rnn.tuning.tasks import Task

# LLVM describes these cores with its old Cortex-A57 model. The Neoverse N1 is a Cortex-A76 for servers.
_MODELS = {
    "aarch64": "cortex-a53",
    **dict.fromkeys(
        ("cortex-a76", "cortex-a76ae", "cortex-a77", "cortex-a78", "cortex-a78ae", "cortex-a78c"), "neoverse-n1"
    ),
}
_END = 0xFFFFFFFF
_ITERATIONS = 12  # of a block that repeats, to reach its steady state


class Trace(NamedTuple):
    blocks: dict[int, list[str]]  # the instructions of each block that ran
    order: np.ndarray


def trace(qemu: Sequence[str], program: Sequence[str | Path], environment: dict[str, str] | None = None) -> list[Trace]:
    """Runs a program under the `qemu` command, and gives what it executed between each pair of getppid() calls."""
    with tempfile.TemporaryDirectory(prefix="tvm_rnn_") as folder:
        variables = {**os.environ, **(environment or {}), "TVM_RNN_TRACE": f"{folder}/trace"}
        plugin = str(_plugin(qemu[0])).replace(",", ",,")
        _run([*qemu, "-plugin", plugin, *program], env=variables)
        words, order = (np.fromfile(f"{folder}/trace.{part}", np.uint32) for part in ("blocks", "order"))
    starts = [0]
    while starts[-1] < len(words):
        starts.append(starts[-1] + 1 + int(words[starts[-1]]))
    code = {int(n): words[starts[n] + 1 : starts[n + 1]] for n in np.unique(order) if n != _END}
    lines = iter(_disassemble(np.concatenate(list(code.values()))))
    blocks = {number: [next(lines) for _ in block] for number, block in code.items()}
    return [Trace(blocks, part[part != _END]) for part in np.split(order, np.flatnonzero(order == _END))[:-1]]


def whole_trace_cycles(traced: Trace, core: str) -> int:
    """Simulates every instruction in order, at about half a minute a million."""
    lines = [line for number in traced.order.tolist() for line in traced.blocks[number]]
    piece = 100_000  # llvm-mca holds kilobytes per instruction
    return sum(_simulate([lines[start : start + piece]], core, 1)[0] for start in range(0, len(lines), piece))


def block_cycles(traced: Trace, core: str) -> float:
    """Prices each block once, as if it looped. That is quick, and exact for the inner loops that take the time."""
    numbers, counts = np.unique(traced.order, return_counts=True)
    prices = _simulate([traced.blocks[number] for number in numbers.tolist()], core, _ITERATIONS)
    return float(np.dot(counts, prices)) / _ITERATIONS


def estimate_library(path: Path, task: Task, core: str) -> float:
    """The cycles of one call of a task's library."""
    tensors = task.manifest["inputs"] + task.manifest["outputs"]
    size = max(8 * int(np.prod([task.dims.get(dim, dim) for dim in tensor["shape"]])) for tensor in tensors)
    arguments = [str(size), *(str(task.dims[dim]) for dim in task.manifest["dims"])]
    return block_cycles(trace(devices.emulator_command(core), [_runner(), path, *arguments])[0], core)


def llvm_tool(name: str) -> str:
    for suffix in (*(f"-{version}" for version in (22, *range(30, 13, -1))), ""):
        if path := shutil.which(name + suffix):
            return path
    raise Error(f"estimating cycles needs {name}: install Debian's llvm-22, or llvm")


def _disassemble(words: np.ndarray) -> list[str]:
    listing = " ".join(map(hex, words.astype("<u4").tobytes()))
    text = _run([llvm_tool("llvm-mc"), "--disassemble", "-triple=aarch64", "-mattr=+all"], input=listing)
    lines = [line.split("//")[0].strip() for line in text.splitlines()]
    # llvm-mca prices a call at 100 cycles, for the callee that it cannot see. Here the callee is in the trace.
    lines = [re.sub(r"^bl(r?)\s", r"b\1 ", line) for line in lines if line and not line.startswith(".")]
    # The in-order models lack the atomic instructions, which Python's libraries use now and then.
    lines = [re.sub(r"^(?:ld(?:add|clr|set)|cas|swp)\w*\s+\w+, (\w+),", r"ldr \1,", line) for line in lines]
    if len(lines) != len(words):
        raise Error(f"llvm-mc could decode only {len(lines)} of {len(words)} instructions")
    return lines


def _simulate(regions: Sequence[Sequence[str]], core: str, iterations: int) -> list[int]:
    source = "".join("# LLVM-MCA-BEGIN\n" + "\n".join(lines) + "\n# LLVM-MCA-END\n" for lines in regions)
    options = (
        f"-mcpu={_MODELS.get(core, core)}",
        f"-iterations={iterations}",
        "-instruction-info=0",
        "-resource-pressure=0",
    )
    report = _run([llvm_tool("llvm-mca"), "-mtriple=aarch64", "-mattr=+dotprod", *options], input=source)
    return [int(cycles) for cycles in re.findall(r"Total Cycles:\s+(\d+)", report)]


def _run(command: Sequence[str | Path], input: str = "", env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, input=input, env=env, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"{Path(command[0]).name} failed with status {done.returncode}: {done.stderr.strip()[-300:]}")
    return done.stdout


@cache
def _plugin(qemu: str) -> Path:
    major = int(re.findall(r"version (\d+)", _run([qemu, "--version"]))[0])
    source = (
        f"#define PLUGIN_VERSION {1 if major < 9 else 2}\n" + Path(__file__).with_name("trace_plugin.c").read_text()
    )

    def fill(folder: Path) -> None:
        (folder / "plugin.c").write_text(source)
        toolchain.link_freestanding(folder / "plugin.c", f"{platform.machine()}-linux-gnu")

    return devices.cached("trace-plugin", source, fill) / "plugin.so"


def _runner() -> Path:
    source = Path(__file__).with_name("trace_runner.c")

    def fill(folder: Path) -> None:
        toolchain.zig("cc", "--target=aarch64-linux-gnu.2.28", "-O1", "-s", source, "-o", "runner", folder=folder)

    return devices.cached("trace-runner", source.read_text(), fill) / "runner"
