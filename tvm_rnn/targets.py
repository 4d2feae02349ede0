"""Turns each way of naming a target into one description of it."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any

import tvm
from tvm.target import codegen

from tvm_rnn.errors import Error, mismatch
from tvm_rnn.runtime.cpu import AARCH64_FEATURES, X86_FEATURES, Cpu, local_cpu
from tvm_rnn.schedules.settings import Machine

_IN_ORDER = {"aarch64", "cortex-a34", "cortex-a35", "cortex-a53", "cortex-a55", "cortex-a510", "cortex-a520"}


@dataclass(frozen=True)
class Target:
    architecture: str
    core: str  # LLVM's name for it, or the architecture's for any core
    features: frozenset[str]  # the extensions that the code may use
    os: str = "linux"

    @property
    def triple(self) -> str:
        return "aarch64-unknown-linux-android24" if self.os == "android" else f"{self.architecture}-linux-gnu"

    @property
    def llvm(self) -> tvm.target.Target:
        if self.architecture == "aarch64":
            # The schedules are for NEON, and phones often disable the SVE that their cores have.
            known, always = AARCH64_FEATURES, ["+neon", "-sve", "-sme"] + ["+reserve-x18"] * (self.os == "android")
            # An in-order core cannot issue an FMA beside a paired load, as it can beside a single one.
            always += ["+slow-paired-128", "+use-postra-scheduler"] * self.machine.in_order
        else:
            known, always = X86_FEATURES, []
        attributes = [f"+{name}" for name in sorted(self.features)] + [
            f"-{name}" for name in known if name not in self.features
        ]
        core = "generic" if self.core == "aarch64" else self.core
        return tvm.target.Target(
            {"kind": "llvm", "mtriple": self.triple, "mcpu": core, "mattr": attributes + always, "num-cores": 1}
        )

    @property
    def machine(self) -> Machine:
        has = self.features.__contains__
        if self.architecture == "aarch64":
            return Machine(True, 4, 32, "sdot" if has("dotprod") else "smull", self.core in _IN_ORDER)
        if has("avx512bw") and has("avx512vl"):
            return Machine(False, 16, 32, "vnni" if has("avx512vnni") else "maddubs")
        if has("avx2"):
            return Machine(False, 8, 16, "vnni" if has("avxvnni") else "maddubs")
        return Machine(False, 4, 16, "plain")


def resolve(target: Any, os: str = "linux") -> Target:
    """Takes `host`, `aarch64`, an LLVM core name, a TVM target, its dict, or an `llvm -mtriple=...` string."""
    options = _options(target)
    triple, core = str(options.get("mtriple", "")), options.get("mcpu")
    if options.get("kind") != "llvm":
        raise mismatch("the kind of target", "llvm", repr(options.get("kind")))
    host = local_cpu()
    architecture = triple.split("-")[0].replace("arm64", "aarch64") or (
        "aarch64" if core in _cores("aarch64") and core != "generic" else host.architecture
    )
    if architecture not in ("aarch64", "x86_64"):
        raise mismatch("the target's architecture", "aarch64 or x86_64", repr(architecture))
    os = "android" if "android" in triple else os
    if os == "android" and architecture != "aarch64":
        raise mismatch("the target of an Android library", "aarch64 or one of its cores", architecture)
    if not triple and not core:
        core = str(codegen.llvm_get_system_cpu())
        return Target(
            architecture, "aarch64" if (architecture, core) == ("aarch64", "generic") else core, host.features, os
        )

    core = {"aarch64": "generic", "x86_64": "x86-64"}[architecture] if core in (None, "generic") else core
    if core not in _cores(architecture):  # LLVM would only log, and fall back to generic code
        raise _unknown(core)
    attributes = options.get("mattr", [])
    attributes = attributes.split(",") if isinstance(attributes, str) else list(attributes)
    probe = tvm.target.Target(
        {"kind": "llvm", "mtriple": f"{architecture}-linux-gnu", "mcpu": core, "mattr": attributes}
    )
    known = AARCH64_FEATURES if architecture == "aarch64" else X86_FEATURES
    features = frozenset(known.keys() & set(map(str, codegen.llvm_get_cpu_features(probe))))
    return Target(architecture, "aarch64" if core == "generic" else core, features, os)


def of_device(core: str, cpu: Cpu, os: str = "linux") -> Target:
    """A device's core, with only those of its extensions that the device offers."""
    named = resolve(core, os)
    return Target(cpu.architecture, named.core, cpu.features if core == "host" else named.features & cpu.features, os)


def _options(target: Any) -> Mapping[str, Any]:
    if isinstance(target, tvm.target.Target):
        return json.loads(str(target))
    if isinstance(target, Mapping):
        return {"kind": "llvm", **target}
    if not isinstance(target, str):
        raise _unknown(target)
    if target in ("host", "aarch64"):
        return {"kind": "llvm"} | ({"mtriple": "aarch64"} if target == "aarch64" else {})
    try:
        if target.lstrip().startswith("{"):
            return _options(json.loads(target))
        kind, *flags = shlex.split(target)
        options = dict(flag.lstrip("-").split("=", 1) for flag in flags)
    except ValueError:
        raise _unknown(target) from None
    if kind != "llvm" and (flags or kind not in _cores("aarch64") | _cores("x86_64")):
        raise _unknown(target)
    return (
        {"kind": "llvm", **options}
        if kind == "llvm"
        else {"kind": "llvm", "mcpu": kind, "mtriple": "aarch64" if kind in _cores("aarch64") else "x86_64"}
    )


@cache
def _cores(architecture: str) -> frozenset[str]:
    target = tvm.target.Target({"kind": "llvm", "mtriple": f"{architecture}-linux-gnu"})
    return frozenset(map(str, codegen.llvm_get_cpu_archlist(target)))


def _unknown(target: object) -> Error:
    similar = get_close_matches(str(target), _cores("aarch64"), 1) or ["cortex-a55"]
    return mismatch(
        "target", f"host, aarch64, an LLVM core name such as {similar[0]}, or a TVM llvm target", repr(target)
    )
