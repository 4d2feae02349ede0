"""Turns each way of naming a target into one description of it."""

import json
import re
import shlex
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any

import tvm
from tvm.target import codegen

from tvm_rnn.errors import Error, mismatch
from tvm_rnn.runtime.cpu import AARCH64_FEATURES, X86_FEATURES, Cpu, local_cpu
from tvm_rnn.schedules.ordering import PIPELINES
from tvm_rnn.schedules.precision import PRECISIONS
from tvm_rnn.schedules.settings import Machine
from tvm_rnn.target import cores

_FEATURES = {"aarch64": list(AARCH64_FEATURES), "x86_64": list(X86_FEATURES)}
_BASELINE = {"aarch64": "generic", "x86_64": "x86-64"}
# LLVM's features that only guide its choice among instructions. Any other may add some, so it is off unless checked.
_TUNING = re.compile(
    r"(fast|slow|false-deps|prefer|no-bypass|fuse|tuning|idiv[lq]|zc[mz]|balance)-|use-postra|.*fusion$"
)
_SPELLINGS = {"arm64": "aarch64", "arm64-v8a": "aarch64-linux-android", "amd64": "x86_64"}
_ARM32 = re.compile(r"arm(32|hf|el|eabi.*|v[4-7].*|v8l)?|thumb.*|aarch32")
SYSTEMS = "linux", "android"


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
    def precisions(self) -> list[str]:
        return [
            name for name in PRECISIONS if name != "fp16" or self.architecture != "x86_64" or "f16c" in self.features
        ]

    @property
    def page_size(self) -> int:
        """The largest that its kernels may have, in bytes."""
        return 65536 if (self.architecture, self.os) == ("aarch64", "linux") else 16384

    @property
    def llvm(self) -> tvm.target.Target:
        """The core, for its timings, with no instruction but the architecture's own and those that `load` checks."""
        core = "generic" if self.core == cores.ANY.name else self.core
        allowed = _everything(self.architecture, _BASELINE[self.architecture]) | self.features
        others = _everything(self.architecture, core) - allowed
        attributes = [f"-{name}" for name in sorted(others) if not _TUNING.match(name)]
        attributes += [f"+{name}" for name in sorted(allowed) if not _TUNING.match(name)]
        attributes += [f"-{name}" for name in _FEATURES[self.architecture] if name not in self.features]
        if self.architecture == "aarch64":
            attributes += ["+reserve-x18"] * (self.os == "android")
            # An in-order core cannot issue an FMA beside a paired load, as it can beside a single one.
            attributes += ["+slow-paired-128", "+use-postra-scheduler"] * self.machine.in_order
        options = {"mcpu": core, "mattr": attributes, "num-cores": 1}
        return tvm.target.Target({"kind": "llvm", "mtriple": self.triple, **options})

    @property
    def assembler_prelude(self) -> str:
        """With this, an instruction that `load` would not check for fails the build."""
        extensions = "".join(f"+{name.removeprefix('full')}" for name in sorted(self.features))
        return f".arch armv8-a{extensions}\n" if self.architecture == "aarch64" else ""

    @property
    def machine(self) -> Machine:
        features = self.features
        if self.architecture == "aarch64":
            # An unnamed core with the dot product is more likely a new big one than an old little one.
            in_order = cores.named(self.core).in_order and not (self.core == cores.ANY.name and "dotprod" in features)
            return Machine(4, 32, features | {"neon"}, in_order, self.core if self.core in PIPELINES else "other")
        if {"avx512bw", "avx512vl"} <= features:
            return Machine(16, 32, frozenset({"avx2", "vnni"} if "avx512vnni" in features else {"avx2"}))
        if "avx2" in features:
            return Machine(8, 16, frozenset({"avx2", "vnni"} if "avxvnni" in features else {"avx2"}))
        return Machine(4, 16, frozenset())


def resolve(target: Any, os: str | None = None) -> Target:
    """Takes `host`, `aarch64`, an LLVM core name or triple, a TVM target, its dict, or `llvm -mtriple=...`."""
    if isinstance(target, Target):
        return target
    options = _options(target)
    if options["kind"] != "llvm":
        raise mismatch("the kind of target", "llvm", repr(options["kind"]))
    triple, core = (str(options.get(key, "")).lower() for key in ("mtriple", "mcpu"))
    architecture = _architecture_of(triple, core)
    if re.search("apple|darwin|ios|windows|bsd", triple):
        raise mismatch("the target's system", "Linux or Android", repr(triple))

    attributes = _attributes(architecture, options.get("mattr", []))
    if not triple and not core:  # this machine may offer less than its core has
        core, offered = str(codegen.llvm_get_system_cpu()), local_cpu().features
        attributes = [f"{'+' if name in offered else '-'}{name}" for name in _FEATURES[architecture]] + attributes
    core = _BASELINE[architecture] if core in ("", "generic") else core
    if core not in _cores(architecture):  # LLVM would only log, and fall back to generic code
        raise _unknown(core)

    os = "android" if "android" in triple else os or "linux"
    if os == "android" and architecture != "aarch64":
        named = f"{core}, which is {architecture}" if triple or "mcpu" in options else f"host, which is {architecture}"
        raise mismatch("the target of an Android library", "aarch64 or one of its cores", named)
    features = _everything(architecture, core, *attributes).intersection(_FEATURES[architecture])
    return Target(architecture, cores.ANY.name if core == "generic" else core, features, os)


def of_device(core: str, cpu: Cpu, os: str | None = None) -> Target:
    """A known core gets those of its extensions that the device offers, and any other all that it offers."""
    named = resolve(core, os)
    features = cpu.features if core in ("host", cores.ANY.name) else named.features & cpu.features
    return Target(cpu.architecture, named.core, features, named.os)


def _options(target: Any) -> Mapping[str, Any]:
    """TVM's dict for a target."""
    if isinstance(target, tvm.target.Target):
        target = str(target)
    if isinstance(target, Mapping):
        return {"kind": "llvm", **target}
    if not isinstance(target, str):
        raise _unknown(target)
    try:
        if target.lstrip().startswith("{"):
            return _options(json.loads(target))
        name, *flags = shlex.split(target)
        if name == "llvm":
            pairs = [flag.lstrip("-").split("=", 1) for flag in flags]
            return _options(dict(pairs) | {"mattr": ",".join(value for key, value in pairs if key == "mattr")})
    except ValueError:
        raise _unknown(target) from None
    name = target.strip().lower()
    if version := re.fullmatch(r"armv([89](\.\d)?)(-?a)?", name):
        return _options({"mtriple": "aarch64", "mattr": [f"+v{version[1].removesuffix('.0')}a"]})
    name = _SPELLINGS.get(name, name)
    is_triple = name in _FEATURES or re.search("-(linux|apple|windows)", name)
    return _options({} if name == "host" else {"mtriple" if is_triple else "mcpu": name})


def _architecture_of(triple: str, core: str) -> str:
    named = triple.partition("-")[0]
    owners = [architecture for architecture in _FEATURES if core in _cores(architecture)]
    if _ARM32.fullmatch(named or core) or (core in _cores("arm") and not owners):
        raise mismatch("the target", "a 64-bit one, such as aarch64", f"{triple or core}, which is 32-bit ARM")
    architecture = _SPELLINGS.get(named, named) or (owners[0] if owners else local_cpu().architecture)
    if architecture not in _FEATURES:
        raise mismatch("the target's architecture", "aarch64 or x86_64", repr(architecture))
    if owners and architecture not in owners:
        raise mismatch(
            "the target's core", f"one for {architecture}, as its triple is", f"{core}, which is {owners[0]}"
        )
    if owners == ["x86_64"] and "64bit" not in _everything(architecture, core):
        raise mismatch("the target", "a 64-bit one, such as x86_64", f"{core}, which is 32-bit x86")
    return architecture


def _attributes(architecture: str, given: Any) -> list[str]:
    """Those of a target's mattr that can be honoured."""
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise mismatch("the target's mattr", 'a list such as ["+neon"]', repr(given))
    core, checked = _BASELINE[architecture], set(_FEATURES[architecture])
    baseline, honoured = _everything(architecture, core) | {"v8a"}, []
    for attribute in filter(None, (name.strip().lower() for name in names)):
        sign, name = ("-" if attribute[0] == "-" else "+"), attribute.lstrip("+-")
        if name not in _everything(architecture, core, f"+{name}"):
            warnings.warn(f"mattr {attribute} is ignored: {architecture} has no such feature", stacklevel=2)
        elif sign == "-" and name in baseline:
            warnings.warn(f"mattr {attribute} is ignored: every {architecture} core has it", stacklevel=2)
        elif sign == "+" and name not in baseline and not _everything(architecture, core, f"+{name}") & checked:
            warnings.warn(
                f"mattr {attribute} is ignored: a library may use only {', '.join(sorted(checked))}", stacklevel=2
            )
        else:
            honoured.append(sign + name)
    return honoured


def _bare(architecture: str, **options: Any) -> tvm.target.Target:
    return tvm.target.Target({"kind": "llvm", "mtriple": f"{architecture}-linux-gnu", **options})


@cache
def _cores(architecture: str) -> frozenset[str]:
    return frozenset(map(str, codegen.llvm_get_cpu_archlist(_bare(architecture))))


@cache
def _everything(architecture: str, core: str, *attributes: str) -> frozenset[str]:
    """All of LLVM's features for a core."""
    return frozenset(map(str, codegen.llvm_get_cpu_features(_bare(architecture, mcpu=core, mattr=list(attributes)))))


def _unknown(target: object) -> Error:
    (similar,) = get_close_matches(str(target), _cores("aarch64"), 1) or ["cortex-a55"]
    expected = f"host, aarch64, an LLVM core name such as {similar}, or a TVM llvm target"
    return mismatch("target", expected, repr(target))
