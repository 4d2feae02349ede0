"""Naming a target, and what a library for it may ask of a processor, a kernel and a linker."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tvm.target import codegen

import tvm_rnn
from tests.linking.test_c_interface import everything
from tests.support import native
from tests.support.reference import Layer, assert_close
from tvm_rnn import devices, layers
from tvm_rnn.compiler import options, pipeline
from tvm_rnn.compiler.linking import link
from tvm_rnn.compiler.linking.assembly import machine_code
from tvm_rnn.runtime import library
from tvm_rnn.runtime.cpu import FEATURES, Cpu, local_cpu
from tvm_rnn.target import cores, llvm, targets

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Cortex-A55", "cortex-a55"),
        (" cortex-a76 ", "cortex-a76"),
        ("arm64", "aarch64"),
        ("AArch64", "aarch64"),
        ("aarch64-linux-gnu", "aarch64"),
        ("arm64-v8a", "llvm -mtriple=aarch64-linux-android"),
        ("ARMv8-A", "aarch64"),
        ("armv8.2-a", "llvm -mtriple=aarch64 -mattr=+lse,+rdm"),
        ("llvm -mcpu=haswell -mattr=-avx2 -mattr=-fma", "llvm -mcpu=haswell -mattr=-avx2,-fma"),
        ("x86_64", "x86-64"),
        ("HOST", "host"),
        *((name, "armv7") for name in ("armhf", "ARMv7-A", "armv7l", "arm-linux-gnueabihf")),
        ("armeabi-v7a", "armv7a-linux-androideabi"),
        ("arm64-apple-darwin", "aarch64-macos"),
        ("llvm -mcpu=Cortex-A53", "cortex-a53"),
        ("Cortex-M4F", "cortex-m4"),
        ("llvm -mtriple=thumbv7em-none-eabihf -mcpu=cortex-m7", "cortex-m7"),
        ("llvm -mtriple=arm-none-eabi -mcpu=cortex-m55 -mfloat-abi=hard", "cortex-m55"),
    ],
)
def test_targets_as_people_type_them(typed, meant):
    assert targets.resolve(typed) == targets.resolve(meant)


@pytest.mark.parametrize("os", [None, "android"])
@pytest.mark.parametrize(
    ("target", "reason"),
    [
        *((name, f"NEON.*found {name}, which has none") for name in ("armeabi", "armv6", "arm1176jzf-s", "cortex-r5")),
        ("x86_64-apple-macos", "aarch64 or one of its cores, found x86_64"),
        ("arm64-apple-ios-simulator", "system.*simulator"),
        ("cortex-a555", "such as cortex-a55.*found 'cortex-a555'"),
        ("i686", "32-bit x86"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=cortex-a55", "one for x86_64.*cortex-a55, which is aarch64"),
        ("riscv64-linux-gnu", "architecture.*found 'riscv64'"),
    ],
)
def test_a_target_is_refused_for_the_true_reason(target, reason, os):
    with pytest.raises(tvm_rnn.Error, match=reason):
        targets.resolve(target, os)


@pytest.mark.parametrize(
    ("target", "os", "reason"),
    [
        ("cortex-m0plus", None, "cortex-m4.*found cortex-m0plus, which has no FPU"),
        ("cortex_m55", None, "such as cortex-m55"),
        ("thumbv7em-none-eabihf", None, "cortex-m4.*cortex-m85"),
        ("llvm -mtriple=arm-none-eabi -mcpu=cortex-m4", None, "hard float.*found soft"),
        ("llvm -mcpu=cortex-m4 -mfloat-abi=softfp", None, "hard float.*found softfp"),
        ("llvm -mcpu=cortex-m55 -mattr=-mve", None, "fixed instructions"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-m55", None, "triple"),
        ("cortex-m55", "android", "no operating system"),
        ("cortex-m4,cortex-m7", None, "serves one core"),
        ("cortex-m55,cortex-a55", None, "one architecture"),
    ],
)
def test_a_microcontrollers_target_is_refused_for_the_true_reason(target, os, reason):
    with pytest.raises(tvm_rnn.Error, match=reason):
        targets.variants(target, os)


def test_the_emulators_core_as_people_type_it():
    assert devices.parse_device("emulator:Cortex-A55").name == "cortex-a55"


def test_attributes_apply_to_the_host(tmp_path):
    wanted = "-avx2" if local_cpu().architecture == "x86_64" else "-dotprod"
    path = tvm_rnn.build(layers.Dense(np.ones((64, 64))), tmp_path / "m.so", f"llvm -mattr={wanted}", precision="int8")
    assert wanted[1:] not in library.read(path).manifest["target"]["features"]
    assert not re.search("zmm|vpmaddubsw.*ymm|sdot", native.disassembly(path))
    assert targets.resolve("host").features == local_cpu().features


@pytest.mark.parametrize(
    ("attribute", "reason"),
    [("+dotprd", "no such feature"), ("-neon", "every aarch64 core"), ("+strict-align", "fixed rules")],
)
def test_an_attribute_that_cannot_apply_is_refused(attribute, reason):
    with pytest.raises(tvm_rnn.Error, match=reason):
        targets.resolve(f"llvm -mtriple=aarch64 -mattr={attribute}")


def test_an_extension_that_the_code_has_no_use_for_may_be_offered():
    assert targets.resolve("llvm -mtriple=aarch64 -mattr=+neon,+crc,+crypto") == targets.resolve("aarch64")


def test_the_table_has_llvms_names_and_each_part_once():
    assert all(targets.resolve(name).core == name for name in cores.CORES)
    parts = [(maker, part) for core in cores.CORES.values() for maker, own in core.parts.items() for part in own]
    assert len(parts) == len(set(parts))
    assert [cores.of_part(part).name for part in [(0x41, 0xD8B), (0x53, 0x003), (0x48, 0xD41)]] == [
        "c1-pro",
        "exynos-m4",
        "cortex-a77",
    ]


def test_an_unknown_core_gets_the_extensions_that_it_reports(tmp_path):
    target = targets.of_device("aarch64", Cpu("aarch64", frozenset(FEATURES["aarch64"])))
    assert target.features == set(FEATURES["aarch64"])
    assert not target.machine.in_order
    assert targets.resolve("aarch64").machine.in_order


def test_a_phone_gets_an_android_library_even_for_a_named_core():
    assert options.choose_target("cortex-a55", "adb://").os == "android"
    assert options.choose_target("cortex-a55", "adb://", "linux").os == "linux"
    assert options.choose_target("cortex-a55", "emulator").os == "linux"


def test_no_core_gets_an_instruction_that_load_does_not_check(tmp_path):
    """The disassembler is told only of the extensions in the manifest, so it cannot decode any other."""
    model = tvm_rnn.Sequential(layers.Embedding(np.ones((5, 300))), Layer("RNN", 300, 4).model)
    program = pipeline.prepare(model, options.Options(targets.resolve("aarch64")), None).variants[0].functions
    newest = [name for name in sorted(llvm.cores("aarch64")) if re.match("c1|.*[x7]25|apple-m|ampere1[bc]", name)]
    for name in (*newest, "cortex-a53", "cortex-a76", "cortex-a510", "neoverse-v2", "olympus", "oryon-1", "a64fx"):
        target = targets.resolve(name)
        for module in machine_code(program, target):
            module.write_to_file(str(tmp_path / "k.o"))
            known = ",".join(f"+{feature}" for feature in (*target.features, "neon"))
            code = native.llvm("objdump", "-d", f"--mattr={known}", tmp_path / "k.o")
            assert "ret" in code
            assert "<unknown>" not in code, name


@pytest.mark.parametrize("architecture", ["aarch64", "x86_64"])
def test_llvm_is_allowed_no_unchecked_extension_for_any_core(architecture):
    unchecked = {"mops", "cssc", "sve", "sme", "rcpc", "sha3", "fp16fml", "complxnum", "hbc", "fptoint", "pauth", "lut"}
    unchecked |= {"xop", "fma4", "egpr", "ndd", "gfni", "avx512bf16", "avx512vbmi2", "avx10.1", "movbe", "lzcnt", "tbm"}
    for name in llvm.cores(architecture) - {"generic"}:
        if architecture == "x86_64" and "64bit" not in llvm.features(architecture, name):
            continue
        target = targets.resolve(name)
        enabled = set(map(str, codegen.llvm_get_cpu_features(target.llvm)))
        assert target.features <= enabled, name
        assert not enabled & unchecked, name


def test_an_android_library_brings_its_own_copying(guarded):
    layer = Layer("GRU", 301, 75)
    for steps in 0, 3:
        feeds = layer.random_inputs(steps, 3, lengths=True)
        assert_close(guarded(layer.model, "emulator", feeds, "cortex-a76", os="android"), layer(**feeds))
    assert native.llvm("nm", "--dynamic", "--undefined-only", guarded.library).split() == ["w", "getauxval"]
    assert re.search("<memcpy>", native.disassembly(guarded.library))


def test_androids_own_copying_at_every_size_and_overlap(tmp_path):
    source = Path(link.__file__).with_name("copying.c").read_text().replace(" *mem", " *own_mem")
    check = """
    int main(void) {
      unsigned char a[400];
      for (int size = 0; size < 150; size++)
        for (int to = 0; to < 250; to += 31) {
          for (int i = 0; i < 400; i++) a[i] = i;
          own_memmove(a + to, a + 93, size);
          for (int i = 0; i < 400; i++)
            if (a[i] != (unsigned char)(i >= to && i < to + size ? i - to + 93 : i)) return 1;
          for (int i = 0; i < 400; i++) a[i] = 1;
          own_memset(a + to, 7, size);
          for (int i = 0; i < 400; i++) if (a[i] != (i >= to && i < to + size ? 7 : 1)) return 2;
        }
      return 0;
    }"""
    (tmp_path / "check.c").write_text(source.replace("return memcpy", "return own_memcpy") + check)
    native.compile_c("emulator", tmp_path, "check.c", "-o", "check")
    assert native.execute("emulator", tmp_path / "check") == b""  # and its status is 0


def test_a_linux_library_loads_on_a_kernel_with_64_kb_pages(tmp_path):
    path = tvm_rnn.build(everything(), tmp_path / "m.so", "aarch64")
    (tmp_path / "load.c").write_text(
        "#include <dlfcn.h>\nint main(int n, char **a) { return !dlopen(a[1], RTLD_NOW); }"
    )
    native.compile_c("emulator", tmp_path, "load.c", "-o", "load")
    command = [*devices.emulator_command("cortex-a53"), "-p", "65536", tmp_path / "load", path]
    assert subprocess.run(command).returncode == 0


def test_a_build_that_cannot_write_raises_an_error(tmp_path):
    """A limit on the size of files stands in for a full disk, at each stage in turn."""
    program = """
import resource, signal, numpy, tvm_rnn
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
model = tvm_rnn.layers.GRU(numpy.ones((24, 3)), numpy.ones((24, 8)))
size = tvm_rnn.build(model, "whole.so").stat().st_size
for limit in 0, 3000, 9000, size - 1:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        tvm_rnn.build(model, "m.so")
    except tvm_rnn.Error as error:
        print(str(error).replace("\\n", " "))
"""
    root = str(Path(tvm_rnn.__file__).parents[1])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r}){program}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert len(re.findall("(?i)cannot write|too large|size limit", done.stdout)) >= len(done.stdout.splitlines()) == 4
    assert not (tmp_path / "m.so").exists()
