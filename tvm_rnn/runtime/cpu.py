"""The instructions that a processor offers, under LLVM's names for them."""

import ctypes
import platform
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tvm_rnn.errors import Error

AT_HWCAP, AT_HWCAP2 = 16, 26

# The extensions that our code may use, and each one's bit among the words that processor.c reads. On ARM those are
# AT_HWCAP and AT_HWCAP2. On x86 they are CPUID's: ecx of leaf 1, then ebx, ecx and edx of leaf 7, and eax of 7.1.
FEATURES = {
    "aarch64": {"lse": 8, "fullfp16": 10, "rdm": 12, "dotprod": 20, "i8mm": 64 + 13, "bf16": 64 + 14},
    "armv7": {"neon": 12, "vfp4": 16},
    "x86_64": {
        "fma": 12,
        "sse4.2": 20,
        "avx": 28,
        "f16c": 29,
        "avx2": 32 + 5,
        "bmi2": 32 + 8,
        "avx512f": 32 + 16,
        "avx512dq": 32 + 17,
        "avx512bw": 32 + 30,
        "avx512vl": 32 + 31,
        "avx512vbmi": 64 + 1,
        "avx512vnni": 64 + 11,
        "avx512fp16": 96 + 23,
        "avxvnni": 128 + 4,
    },
}


class Cpu(NamedTuple):
    architecture: str  # a key of FEATURES
    features: frozenset[str]


def arm_cpu(architecture: str, hwcap: int, hwcap2: int) -> Cpu:
    bits = hwcap | hwcap2 << 64
    return Cpu(architecture, frozenset(name for name, bit in FEATURES[architecture].items() if bits >> bit & 1))


def x86_cpu(cpuinfo: str) -> Cpu:
    flags = set(cpuinfo.replace("_", "").split())
    return Cpu("x86_64", frozenset(name for name in FEATURES["x86_64"] if name.replace(".", "") in flags))


@cache
def local_cpu() -> Cpu:
    system, architecture = platform.system(), platform.machine()
    if system == "Linux" and architecture == "x86_64":
        return x86_cpu(Path("/proc/cpuinfo").read_text("utf-8"))
    if system == "Linux" and architecture == "aarch64":
        getauxval = ctypes.CDLL(None).getauxval  # under QEMU, /proc/cpuinfo describes the host
        getauxval.restype = ctypes.c_ulong
        return arm_cpu(architecture, getauxval(AT_HWCAP), getauxval(AT_HWCAP2))
    raise Error(
        f"libraries run only on 64-bit Linux, and this machine is {system} on {architecture}: "
        "name the target to build for, or the device to run on"
    )
