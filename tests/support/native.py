"""Compiles and runs C programs for either device, and reads built libraries."""

import shutil
import subprocess
import sys

from tvm_rnn import devices
from tvm_rnn.devices.emulator import is_32_bit


def triple(device):
    arm = "arm-linux-gnueabihf" if is_32_bit(device.partition(":")[2]) else "aarch64-linux-gnu"
    return "native" if device == "local" else f"{arm}.2.28"


def compile_for(triple, folder, *arguments):
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", f"--target={triple}", "-O1", "-mcpu=baseline", *arguments],
        cwd=folder,
        check=True,
    )


def compile_c(device, folder, *arguments):
    compile_for(triple(device), folder, *arguments)


def execute(device, program, *arguments, stdin=b""):
    prefix = [] if device == "local" else devices.emulator_command(device.partition(":")[2] or "cortex-a76")
    if prefix:  # a library for Android asks for glibc by another name
        alias = program.parent / f"android-{triple(device)}/libc.so"
        if not alias.is_symlink():
            alias.parent.mkdir()
            alias.symlink_to(f"{prefix[prefix.index('-L') + 1]}/lib/libc.so.6")
        prefix += ["-E", f"LD_LIBRARY_PATH={alias.parent}"]
    command = [*prefix, program, *map(str, arguments)]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, cwd=program.parent, check=True).stdout


def llvm_tool(name):
    for suffix in (*(f"-{version}" for version in range(30, 13, -1)), ""):
        if path := shutil.which(name + suffix):
            return path
    raise FileNotFoundError(f"the tests need {name}: install Debian's llvm")


def llvm(tool, *arguments):
    return subprocess.run([llvm_tool(f"llvm-{tool}"), *arguments], capture_output=True, text=True, check=True).stdout


def disassembly(library):
    """An older llvm-objdump decodes only the extensions that it is told of."""
    header = llvm("readelf", "--file-header", library)
    extensions = ["--mattr=+v9.3a,+fullfp16,+fp16fml,+sve2,+sme,+crypto,+sha3,+mte"] if "AArch64" in header else []
    if "ELF32" in header:
        is_archive = str(library).endswith(".a")
        extensions += ["--triple=thumbv8.1m.main", "--mcpu=cortex-m55"] if is_archive else ["--mattr=+neon,+vfp4"]
    return llvm("objdump", "-d", "--no-show-raw-insn", "--no-leading-addr", *extensions, library)
