"""Which cores an ARM processor has, and which of them to run on."""

import re
from collections.abc import Mapping
from typing import NamedTuple

ARM, QUALCOMM, NVIDIA, HISILICON = 0x41, 0x51, 0x4E, 0x48
UNKNOWN_CORE = "aarch64"
CLUSTERS = "big", "little"

# LLVM's name for each implementer and part number. Qualcomm's Kryo cores are ARM's under other numbers.
CORES = {
    (ARM, 0xD03): "cortex-a53",
    (ARM, 0xD04): "cortex-a35",
    (ARM, 0xD05): "cortex-a55",
    (ARM, 0xD07): "cortex-a57",
    (ARM, 0xD08): "cortex-a72",
    (ARM, 0xD09): "cortex-a73",
    (ARM, 0xD0A): "cortex-a75",
    (ARM, 0xD0B): "cortex-a76",
    (ARM, 0xD0C): "neoverse-n1",
    (ARM, 0xD0D): "cortex-a77",
    (ARM, 0xD40): "neoverse-v1",
    (ARM, 0xD41): "cortex-a78",
    (ARM, 0xD42): "cortex-a78ae",
    (ARM, 0xD44): "cortex-x1",
    (ARM, 0xD46): "cortex-a510",
    (ARM, 0xD47): "cortex-a710",
    (ARM, 0xD48): "cortex-x2",
    (ARM, 0xD49): "neoverse-n2",
    (ARM, 0xD4B): "cortex-a78c",
    (ARM, 0xD4D): "cortex-a715",
    (ARM, 0xD4E): "cortex-x3",
    (ARM, 0xD4F): "neoverse-v2",
    (ARM, 0xD80): "cortex-a520",
    (ARM, 0xD81): "cortex-a720",
    (ARM, 0xD82): "cortex-x4",
    (ARM, 0xD85): "cortex-x925",
    (ARM, 0xD87): "cortex-a725",
    (QUALCOMM, 0x001): "oryon-1",
    (QUALCOMM, 0x800): "cortex-a73",
    (QUALCOMM, 0x801): "cortex-a53",
    (QUALCOMM, 0x802): "cortex-a75",
    (QUALCOMM, 0x803): "cortex-a55",
    (QUALCOMM, 0x804): "cortex-a76",
    (QUALCOMM, 0x805): "cortex-a55",
    (NVIDIA, 0x004): "carmel",
    (HISILICON, 0xD40): "cortex-a76",
}
# These are the little ones even where their clock is the faster, as on the Amlogic S922X.
IN_ORDER_CORES = {"cortex-a35", "cortex-a53", "cortex-a55", "cortex-a510", "cortex-a520"}

Part = tuple[int, int]


class Cluster(NamedTuple):
    core: str
    cpus: list[int]
    others: list[int]  # the remaining CPUs, the most similar first

    def cpus_for(self, threads: int) -> list[int]:
        """The cluster's CPUs, and as many others as it takes to give each thread its own."""
        return (self.cpus + self.others)[: max(threads, len(self.cpus))]


def parts_in_cpuinfo(cpuinfo: str) -> dict[int, Part]:
    pattern = r"^processor\s*: (\d+)\n(?:.+\n)*?CPU implementer\s*: (\w+)\n(?:.+\n)*?CPU part\s*: (\w+)"
    return {int(cpu): (int(maker, 16), int(part, 16)) for cpu, maker, part in re.findall(pattern, cpuinfo, re.M)}


def part_in_midr(midr: int) -> Part:
    return midr >> 24 & 0xFF, midr >> 4 & 0xFFF


def choose_cluster(parts: Mapping[int, Part], clocks: Mapping[int, int], cluster: str) -> Cluster:
    """The fastest or the slowest kind of core, given each CPU's part and highest clock rate, where known."""

    def speed(cpu: int) -> tuple[bool, int, int]:
        return CORES.get(parts[cpu]) not in IN_ORDER_CORES, clocks.get(cpu, 0), cpu  # big ones usually come last

    ranked = sorted(parts, key=speed, reverse=cluster == "big")
    chosen = parts[ranked[0]]
    cpus = [cpu for cpu in ranked if parts[cpu] == chosen]
    return Cluster(CORES.get(chosen, UNKNOWN_CORE), cpus, [cpu for cpu in ranked if cpu not in cpus])
