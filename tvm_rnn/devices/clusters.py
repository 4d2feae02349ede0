"""Groups an ARM processor's CPUs into clusters of one kind and speed."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tvm_rnn.target import cores
from tvm_rnn.target.cores import Part

CLUSTERS = "big", "little"


class Cluster(NamedTuple):
    core: str
    cpus: list[int]
    others: list[int]  # the remaining CPUs, in the order in which to borrow them

    def cpus_for(self, threads: int) -> list[int]:
        """The cluster's CPUs, and as many others as it takes to give each thread its own."""
        return (self.cpus + self.others)[: max(threads, len(self.cpus))]


def parts_in_cpuinfo(cpuinfo: str) -> dict[int, Part]:
    pattern = r"^processor\s*: (\d+)\n(?:.+\n)*?CPU implementer\s*: (\w+)\n(?:.+\n)*?CPU part\s*: (\w+)"
    return {int(cpu): (int(maker, 16), int(part, 16)) for cpu, maker, part in re.findall(pattern, cpuinfo, re.M)}


def part_in_midr(midr: int) -> Part:
    return midr >> 24 & 0xFF, midr >> 4 & 0xFFF


def ranked_clusters(parts: Mapping[int, Part], ratings: Sequence[Mapping[int, int]], first: str) -> list[Cluster]:
    """Every cluster, from the big or the little end. `ratings` are measures of each CPU's speed, the best first."""
    complete = [rating for rating in ratings if all(map(rating.get, parts))]  # a gap is not a slow CPU

    def speed(cpu: int) -> tuple[int, ...]:
        core = cores.of_part(parts[cpu])
        return not (core and core.in_order), *(rating[cpu] for rating in complete)

    kinds: dict[tuple[Part, tuple[int, ...]], list[int]] = {}
    for cpu in sorted(parts, key=lambda cpu: (speed(cpu), cpu), reverse=first == "big"):  # big ones usually come last
        kinds.setdefault((parts[cpu], speed(cpu)), []).append(cpu)
    groups = list(kinds.values())
    # A cluster is used only if the earlier ones refused, so it borrows from them last.
    return [
        Cluster(
            (cores.of_part(parts[cpus[0]]) or cores.ANY).name,
            cpus,
            [cpu for group in groups[place + 1 :] + groups[:place] for cpu in group],
        )
        for place, cpus in enumerate(groups)
    ]
