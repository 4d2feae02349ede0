"""One processor and system to compile for, as LLVM, the assembler and the schedules each need it told."""

from dataclasses import dataclass, field
from typing import Any

import tvm

from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.weights.formats import FP16, Format
from tvm_rnn.target.architectures import ARCHITECTURES, Architecture, Extension
from tvm_rnn.target.microcontrollers import MICROCONTROLLERS, SYSTEM
from tvm_rnn.target.platforms import PLATFORMS, Platform, may_meet_cortex_a53


@dataclass(frozen=True)
class Target:
    architecture: str
    core: str  # LLVM's name for it, or the architecture's for any core
    features: frozenset[str]  # the extensions that the code may use
    os: str = "linux"
    also_for: tuple[str, ...] = field(default=(), compare=False)  # other cores that were named, and run this code

    @property
    def platform(self) -> Platform:
        if self.is_bare:
            return Platform(MICROCONTROLLERS[self.core].triple, 0, ())
        return PLATFORMS[self.architecture, self.os]

    @property
    def is_bare(self) -> bool:
        """Whether it is a microcontroller, with no operating system and no C library."""
        return self.os == SYSTEM

    @property
    def traits(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    def lacks_for(self, format: Format) -> Extension | None:
        needed = self.traits.widens_fp16
        return needed if format == FP16 and needed and needed.extension not in self.features else None

    @property
    def suits_cortex_a53(self) -> bool:
        """It has no extension, so it may run any code that needs none, such as that for the big core beside it."""
        return may_meet_cortex_a53(self.platform.triple) and not self.features

    @property
    def is_little(self) -> bool:
        """Whether a library can have this code beside a big core's with the same instructions, and tell them apart."""
        return "dotprod" in self.features and self.machine.in_order and self.os in ("linux", "android")

    def manifest(self) -> dict[str, Any]:
        return {"architecture": self.architecture, "core": self.core, "features": sorted(self.features), "os": self.os}

    @property
    def llvm(self) -> tvm.target.Target:
        """The core, for its timings, with no instruction but the architecture's own and those that a call checks."""
        options = self.traits.llvm_options(self.core, self.features, self.os)
        return tvm.target.Target({"kind": "llvm", "mtriple": self.platform.triple, "num-cores": 1, **options})

    @property
    def machine(self) -> Machine:
        return self.traits.machine(self.core, self.features)
