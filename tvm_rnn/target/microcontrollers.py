"""The Cortex-M cores, which run no operating system. A library for one is an archive that serves it alone."""

from typing import NamedTuple

ARCHITECTURE, SYSTEM = "cortex-m", "none"


class Microcontroller(NamedTuple):
    instruction_set: str  # as a triple starts
    fpu: str  # as GCC and clang name the least that the code needs
    features: frozenset[str]  # beyond a Cortex-M4's, under LLVM's names

    @property
    def triple(self) -> str:
        return f"{self.instruction_set}-unknown-none-eabihf"  # TVM does not fill in the vendor


_HELIUM = Microcontroller("thumbv8.1m.main", "fp-armv8-fullfp16-d16", frozenset({"fp-armv8d16sp", "v8m", "mve.fp"}))
MICROCONTROLLERS = {
    "cortex-m4": Microcontroller("thumbv7em", "fpv4-sp-d16", frozenset()),
    # Chips choose whether its FPU has float64, and an STM32F746's has not, so the code does without.
    "cortex-m7": Microcontroller("thumbv7em", "fpv5-sp-d16", frozenset({"fp-armv8d16sp"})),
    "cortex-m33": Microcontroller("thumbv8m.main", "fpv5-sp-d16", frozenset({"fp-armv8d16sp", "v8m"})),
    "cortex-m55": _HELIUM,
    "cortex-m85": _HELIUM,
}
