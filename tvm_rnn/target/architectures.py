"""What LLVM, the assembler and the schedules must each be told of an architecture."""

import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from tvm_rnn.runtime.cpu import FEATURES
from tvm_rnn.schedules.backends import armv7, neon, x86
from tvm_rnn.schedules.backends.cortex_m import helium, scalar
from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.target import cores, llvm, microcontrollers

# LLVM's features that only guide its choice among instructions. Any other may add some, so it is off unless checked.
_TUNING = re.compile(
    r"(fast|slow|false-deps|prefer|no-bypass|fuse|tuning|idiv[lq]|zc[mz]|balance)-|use-postra|.*fusion$"
)
_CORTEX_M_OPTIONS = [
    "-unroll-threshold-aggressive:uint=40",  # the schedules have already unrolled what repays its flash
    "-enable-arm-maskedgatscat:bool=false",  # LLVM 22's own gathers may take an offset that has no encoding
]


class Extension(NamedTuple):
    extension: str
    plainest: str  # the plainest target that has it


class Architecture(ABC):
    name: str
    widens_fp16: Extension | None = None  # what converts fp16 to float32, if not every core can

    @abstractmethod
    def machine(self, core: str, features: frozenset[str]) -> Machine: ...

    def llvm_options(self, core: str, features: frozenset[str], os: str) -> dict[str, Any]:
        allowed = llvm.features(self.name, llvm.BASELINE[self.name]) | features
        others = llvm.features(self.name, core) - allowed
        attributes = [f"-{name}" for name in sorted(others) if not _TUNING.match(name)]
        attributes += [f"+{name}" for name in sorted(allowed) if not _TUNING.match(name)]
        attributes += [f"-{name}" for name in FEATURES[self.name] if name not in features]
        return {"mcpu": llvm.cpu_name(core), "mattr": attributes}

    def assembler_prelude(self, features: frozenset[str]) -> str:
        return ""


class _Aarch64(Architecture):
    name = "aarch64"

    def machine(self, core: str, features: frozenset[str]) -> Machine:
        # An unnamed core with the dot product is more likely a new big one than an old little one.
        in_order = cores.named(core).in_order and not (core == cores.ANY.name and "dotprod" in features)
        return neon.Neon.of(core, features, in_order)

    def llvm_options(self, core: str, features: frozenset[str], os: str) -> dict[str, Any]:
        options = super().llvm_options(core, features, os)
        options["mattr"] += ["+reserve-x18"] * (os != "linux")
        # An in-order core cannot issue an FMA beside a paired load, as it can beside a single one.
        options["mattr"] += ["+slow-paired-128", "+use-postra-scheduler"] * self.machine(core, features).in_order
        return options

    def assembler_prelude(self, features: frozenset[str]) -> str:
        """With this, an instruction that a call would not check for fails the build."""
        return ".arch armv8-a" + "".join(f"+{name.removeprefix('full')}" for name in sorted(features)) + "\n"


class _Armv7(Architecture):
    name, widens_fp16 = "armv7", Extension("vfp4", "cortex-a7")

    def machine(self, core: str, features: frozenset[str]) -> Machine:
        return armv7.MACHINE

    def llvm_options(self, core: str, features: frozenset[str], os: str) -> dict[str, Any]:
        """Always ARMv7's own instructions, even for a newer core that runs a 32-bit system."""
        attributes = [f"+{name}" for name in sorted(features)]
        return {"mcpu": "generic", "mattr": attributes, "mfloat-abi": "hard" if os == "linux" else "soft"}


class _CortexM(Architecture):
    name = microcontrollers.ARCHITECTURE

    def machine(self, core: str, features: frozenset[str]) -> Machine:
        return helium.MACHINE if "mve.fp" in features else scalar.MACHINE

    def llvm_options(self, core: str, features: frozenset[str], os: str) -> dict[str, Any]:
        # A Cortex-M7 need not have float64, and loads a constant in less code than it takes to move one.
        # A Cortex-M85 need not guard branches. LLVM may split Helium's predicated blocks with a pool of constants.
        attributes = ["-pacbti", "+execute-only"] if "mve.fp" in features else ["-fp64", "+no-movt"]
        options = {"mfloat-abi": "hard", "vector-width": 128, "cl-opt": _CORTEX_M_OPTIONS}
        return {"mcpu": core, "mattr": attributes, **options}


class _X86(Architecture):
    name, widens_fp16 = "x86_64", Extension("f16c", "x86-64-v3")

    def machine(self, core: str, features: frozenset[str]) -> Machine:
        return x86.X86.of(features)


ARCHITECTURES = {each.name: each for each in (_Aarch64(), _Armv7(), _CortexM(), _X86())}
