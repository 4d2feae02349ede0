"""Links programs for a Cortex-M with the example's start-up file, and boots them under QEMU."""

import subprocess
import sys
from pathlib import Path

from tvm_rnn.target.toolchain import package_folder

EXAMPLE = Path(__file__).parents[2] / "examples/microcontroller"
BOARDS = {"cortex-m4": "mps2-an386", "cortex-m7": "mps2-an500", "cortex-m55": "mps3-an547"}
FPUS = {"cortex-m4": "fpv4-sp-d16", "cortex-m7": "fpv5-sp-d16", "cortex-m33": "fpv5-sp-d16"}
PRELUDE = """
#include <stddef.h>
#include <stdint.h>
#include "console.h"
__attribute__((used, section(".stack"))) static uint32_t stack[8192];
#define CHECK(condition) do if (!(condition)) print("failed: " #condition "\\n"), stop(1); while (0)
"""


def quietly(*command, folder):
    """A warning is a failure."""
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def link(core, folder, source, *others, compiler="gcc", fpu=None):
    """With no C library, and none of the compiler's own."""
    (folder / "app.c").write_text(PRELUDE + source)
    fpu, script = fpu or FPUS.get(core), "mps3.ld" if core in ("cortex-m55", "cortex-m85") else "mps2.ld"
    flags = ["-mfloat-abi=hard", *[f"-mfpu={fpu}"] * bool(fpu), "-Os", "-ffreestanding", "-Wall", f"-I{EXAMPLE}"]
    sources, linking = ["app.c", EXAMPLE / "startup.c"], [f"-L{EXAMPLE}", f"-T{script}", *others, "-o", "app.elf"]
    if compiler == "gcc":
        cpu = core.replace("m85", "m55")  # GCC knows the Cortex-M85 from version 13
        quietly("arm-none-eabi-gcc", f"-mcpu={cpu}", *flags, "-nostdlib", *sources, *linking, folder=folder)
    else:
        zig = sys.executable, "-m", "ziglang"
        flags += ["--target=thumb-none-eabihf", f"-mcpu={core}", "-fno-exceptions", "-ffunction-sections", "-c"]
        flags += [f"-isystem{package_folder('ziglang') / 'lib/include'}"]
        quietly(*zig, "clang", *flags, *sources, folder=folder)
        quietly(*zig, "ld.lld", "app.o", "startup.o", *linking, folder=folder)
    return folder / "app.elf"


def boot(core, program):
    """What it prints."""
    command = ["qemu-system-arm", "-machine", BOARDS[core], "-display", "none", "-semihosting", "-kernel", program]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stderr


def sections(path):
    """The size and the address of each."""
    rows = (line.split() for line in quietly("arm-none-eabi-size", "-A", path, folder=path.parent).splitlines())
    return {row[0]: (int(row[1]), int(row[2])) for row in rows if row and row[0].startswith(".")}
