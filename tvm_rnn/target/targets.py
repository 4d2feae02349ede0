"""Turns each way of naming a target into one description of it."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import tvm
from tvm.target import codegen

from tvm_rnn.errors import Error, mismatch, one_of
from tvm_rnn.runtime.cpu import FEATURES, Cpu, local_cpu
from tvm_rnn.target import llvm, microcontrollers
from tvm_rnn.target.description import Target
from tvm_rnn.target.microcontrollers import MICROCONTROLLERS
from tvm_rnn.target.platforms import ANDROID_ABIS, PLATFORMS

_SPELLINGS = {"arm64": "aarch64", "amd64": "x86_64", "cortex-m4f": "cortex-m4", "cortex-m7f": "cortex-m7"}
_SPELLINGS |= {abi: f"{name}-linux-android" for abi, name in ANDROID_ABIS.items() if abi != name}
_ARMV7 = re.compile(r"arm(32|hf|v7(-?a|l|hf|ve)?|v8l)?|thumbv7a?|aarch32")
_WITHOUT_NEON = re.compile(r"arm(el|eabi|v[4-7].*)|thumb.*")
_M_PROFILE = re.compile(r"(arm|thumb)v(6s?|7e?|8(\.1)?)-?m")
_SYSTEMS = {"android": "android", "ios": "ios", "macos": "macos", "darwin": "macos"}  # by a word of the triple
_OTHER_SYSTEMS = "windows|bsd|simulator|macabi|watchos|tvos|xros|none-"


def resolve(target: Any, os: str | None = None) -> Target:
    """Takes `host`, an architecture, an LLVM core name or triple, a TVM target, its dict, or `llvm -mtriple=...`."""
    if isinstance(target, Target):
        return target
    options = _options(target)
    if options["kind"] != "llvm":
        raise mismatch("the kind of target", "llvm", repr(options["kind"]))
    triple, core = (str(options.get(key, "")).lower() for key in ("mtriple", "mcpu"))
    if core.startswith("cortex-m") or _M_PROFILE.match(triple or core):
        return _microcontroller(core, triple, options, os)
    architecture = _architecture_of(triple, core)
    os = _system_of(triple, architecture, os)

    attributes = _attributes(architecture, options.get("mattr", []))
    if not triple and not core:  # this machine may offer less than its core has
        core, offered = str(codegen.llvm_get_system_cpu()), local_cpu().features
        attributes = [f"{'+' if name in offered else '-'}{name}" for name in FEATURES[architecture]] + attributes
    if core in ("", "generic"):
        core = "x86-64-v2" if (architecture, os) == ("x86_64", "android") else llvm.BASELINE[architecture]
    if core not in llvm.cores(architecture):  # LLVM would only log, and fall back to generic code
        raise _unknown(core)
    features = llvm.features(architecture, core, *attributes).intersection(FEATURES[architecture])
    return Target(architecture, architecture if core == "generic" else core, features, os)


def variants(given: Any, os: str | None = None) -> list[Target]:
    """What a target or a list of them stands for, in the order that a library tries them: the most capable first."""
    names = given if isinstance(given, list | tuple) else [given]
    names = [part for name in names for part in (name.split(",") if _is_list_of_names(name) else [name])]
    if not names:
        raise mismatch("target", "at least one", "an empty list")
    os = os or next((own.os for own in map(resolve, names) if own.os != "linux" and not own.is_bare), None)
    found = list(dict.fromkeys(target for name in names for target in _expanded(name, os)))
    if len(kinds := {f"{target.architecture} ({target.os})" for target in found}) > 1:
        raise mismatch("the targets of one library", "one architecture and system", " and ".join(sorted(kinds)))
    if len(found) > 1 and found[0].is_bare:
        cores = " and ".join(target.core for target in found)
        raise Error(f"an archive for a microcontroller serves one core: build one each for {cores}")
    # Of the processors that a library cannot tell apart, the last serves all.
    alike = defaultdict(list)
    for target in found:
        alike[target.features, target.is_little].append(target)
    kept = [replace(last, also_for=tuple(other.core for other in others)) for *others, last in alike.values()]
    return sorted(kept, key=lambda target: (len(target.features), not target.is_little))[::-1]


def usual(architecture: str, os: str) -> list[Target]:
    return variants(PLATFORMS[architecture, os].usual, os)


def of_device(core: str, cpu: Cpu, os: str | None = None) -> Target:
    """A known core gets those of its extensions that the device offers, and any other all that it offers."""
    if (named := resolve(core, os)).is_bare:
        return named
    features = cpu.features if core in ("host", cpu.architecture) else named.features & cpu.features
    return Target(cpu.architecture, named.core, features, named.os)


def _microcontroller(core: str, triple: str, options: Mapping[str, Any], os: str | None) -> Target:
    if core not in MICROCONTROLLERS:
        is_plain = re.fullmatch(r"cortex-m(0|0plus|0\+|1|3|23)", core)
        found = f"{core}, which has no FPU" if is_plain else core or triple
        raise mismatch("a microcontroller's target", one_of(MICROCONTROLLERS), found)
    if triple and (not re.match("thumb|arm(?!64)", triple) or re.search("linux|apple|windows", triple)):
        raise mismatch(f"the triple of a target for {core}", MICROCONTROLLERS[core].triple, repr(triple))
    if (abi := options.get("mfloat-abi", "soft" if triple.endswith("eabi") else "hard")) != "hard":
        raise mismatch("the target's ABI", f"hard float, as in {MICROCONTROLLERS[core].triple}", f"{abi} float")
    if attributes := options.get("mattr"):
        raise _unusable(str(attributes), f"the code for {core} has fixed instructions")
    if os not in (None, microcontrollers.SYSTEM):
        raise Error(f"{core} runs no operating system: leave out `os`")
    return Target(microcontrollers.ARCHITECTURE, core, MICROCONTROLLERS[core].features, microcontrollers.SYSTEM)


def _is_list_of_names(name: Any) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[\w.-]+(\s*,\s*[\w.-]+)+", name.strip()))


def _expanded(name: Any, os: str | None) -> list[Target]:
    target = resolve(name, os)
    is_abi = isinstance(name, str) and name.strip().lower() in ANDROID_ABIS and target.os == "android"
    return usual(target.architecture, target.os) if is_abi else [target]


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
    name = "armv7" if _ARMV7.fullmatch(name) else _SPELLINGS.get(name, name)
    is_triple = name in FEATURES or re.search("-(linux|apple|windows|macos|ios)", name)
    return _options({} if name == "host" else {"mtriple" if is_triple else "mcpu": name})


def _architecture_of(triple: str, core: str) -> str:
    named = triple.partition("-")[0]
    named = "armv7" if _ARMV7.fullmatch(named) else _SPELLINGS.get(named, named)
    owners = [architecture for architecture in FEATURES if core in llvm.cores(architecture)]
    is_old = owners == ["armv7"] and not re.match("cortex-a|krait|swift", core)
    if is_old or (named != "armv7" and _WITHOUT_NEON.fullmatch(named or core)):
        expected = "one with NEON, from armv7 up, or else a Cortex-M with an FPU"
        raise mismatch("the target", expected, f"{core or triple}, which has none")
    if core and not owners and not named:
        raise _unknown(core)
    architecture = named or (owners[0] if owners else local_cpu().architecture)
    if architecture not in FEATURES:
        raise mismatch("the target's architecture", one_of(FEATURES), repr(architecture))
    if owners and architecture not in owners:
        raise mismatch(
            "the target's core", f"one for {architecture}, as its triple is", f"{core}, which is {owners[0]}"
        )
    if owners == ["x86_64"] and "64bit" not in llvm.features(architecture, core):
        raise mismatch("the target", "a 64-bit one, such as x86_64", f"{core}, which is 32-bit x86")
    return architecture


def _system_of(triple: str, architecture: str, given: str | None) -> str:
    """The triple's, unless that is plain Linux."""
    os = next((system for word, system in _SYSTEMS.items() if word in triple), given or "linux")
    if re.search(_OTHER_SYSTEMS, triple.replace("none-linux", "linux")) or ("apple" in triple and os == "linux"):
        raise mismatch("the target's system", "Linux, Android, macOS or iOS itself", repr(triple))
    if (architecture, os) not in PLATFORMS:
        raise mismatch(f"the target of a library for {os}", "aarch64 or one of its cores", architecture)
    if os == "linux" and triple.endswith("eabi"):
        raise mismatch("the target's ABI", "hard float, as in arm-linux-gnueabihf", repr(triple))
    if given not in (None, "linux", os):
        raise mismatch("os", f"{os}, which the target names", given)
    return os


def _attributes(architecture: str, given: Any) -> list[str]:
    """Those of a target's mattr that bear on the code."""
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise mismatch("the target's mattr", 'a list such as ["+neon"]', repr(given))
    core, checked = llvm.BASELINE[architecture], set(FEATURES[architecture])
    baseline, honoured = llvm.features(architecture, core) | {"v8a"}, []
    for attribute in filter(None, (name.strip().lower() for name in names)):
        sign, name = ("-" if attribute[0] == "-" else "+"), attribute.lstrip("+-")
        implied = llvm.features(architecture, core, f"+{name}")
        if name not in implied:
            raise _unusable(attribute, f"LLVM knows no such feature of {architecture}")
        if sign == "-" and name in baseline:
            raise _unusable(attribute, f"every {architecture} core has it, and the code may use it")
        if sign == "-" or name in baseline or (implied - baseline) & checked:
            honoured.append(sign + name)
        elif name not in llvm.extensions(architecture):  # the code is free to leave an extension unused
            raise _unusable(attribute, "it is no extension of the processor, and a library's code has fixed rules")
    return honoured


def _unusable(attribute: str, reason: str) -> Error:
    return Error(f"the target's mattr {attribute} cannot apply: {reason}. Remove it from the target")


def _unknown(target: object) -> Error:
    (similar,) = get_close_matches(str(target), {*llvm.cores("aarch64"), *MICROCONTROLLERS}, 1) or ["cortex-a55"]
    expected = f"host, aarch64, armv7, an Android ABI, an LLVM core name such as {similar}, or a TVM llvm target"
    return mismatch("target", expected, repr(target))
