"""Archives for a Cortex-M: what they need from an app, where their parts go, and the example."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tvm_rnn
from tests.linking import firmware
from tests.support import native, onnx_models
from tests.support.reference import Layer
from tvm_rnn.cli import main
from tvm_rnn.compiler.linking import bare
from tvm_rnn.runtime import library

# Everything here but the product takes a helper on some core.
AWKWARD = """(float[N, 4] x, int64[N, 4] k) => (float[N, 4] y) {
    wide = Cast<to = 11>(x)
    square = Mul(wide, wide)
    sum = Add(square, wide)
    narrow = Cast<to = 1>(sum)
    scaled = Mul(narrow, large)
    whole = Cast<to = 7>(scaled)
    quotient = Div(whole, k)
    back = Cast<to = 1>(quotient)
    low = Floor(x)
    high = Ceil(x)
    rounded = Round(wide)
    near = Cast<to = 1>(rounded)
    angle = Mul(x, large)
    sine = Sin(angle)
    half = Cast<to = 10>(x)
    full = Cast<to = 1>(half)
    product = MatMul(x, W)
    y = Sum(back, low, high, near, sine, full, product)
}"""
X, K = np.float32([[0.3, -0.7, 2.5, -1.6]]), np.int64([[3 << 33, 5 << 33, -7 << 33, 9 << 33]])
# The app has functions of the same names, which the archives must neither call nor replace.
TWO_MODELS = """
#include "first.h"
#include "second.h"
void __aeabi_memcpy(void) { stop(2); }
void __aeabi_memclr(void) { stop(3); }
void __aeabi_ldivmod(void) { stop(4); }
void __aeabi_dmul(void) { stop(5); }
void *memcpy(void *to, const void *from, size_t size) { stop(6); return to; }
static const float x[] = {0.3f, -0.7f, 2.5f, -1.6f};
static const int64_t k[] = {3LL << 33, 5LL << 33, -(7LL << 33), 9LL << 33};
static float y[4];
#define RUN(name, NAME) { \\
  static char workspace[NAME##_WORKSPACE_SIZE]; \\
  static const name##_inputs inputs = {.x = x, .k = k}; \\
  CHECK(!name##_run(&(name##_dims){1}, &inputs, &(name##_outputs){y}, NULL, workspace, sizeof workspace)); \\
  for (int i = 0; i < 4; i++) print_number((int)(y[i] * 1000), ' '); }
int main(void) { RUN(first, FIRST) RUN(second, SECOND) return 0; }
"""


@pytest.mark.parametrize(
    "core", [pytest.param("cortex-m4", marks=pytest.mark.quick), "cortex-m7", "cortex-m33", "cortex-m55", "cortex-m85"]
)
def test_two_archives_link_with_no_runtime(core, tmp_path):
    model = onnx_models.read(tmp_path, AWKWARD, W=(4, 4), large=np.float32(2**40))
    archives = [tvm_rnn.build(model, tmp_path / f"{name}.a", core) for name in ("first", "second")]
    symbols = [line.split()[-2:] for line in native.llvm("nm", archives[0]).splitlines() if " " in line]
    assert {kind for kind, _ in symbols} <= set("Ttrn")  # none is undefined, weak or writable
    assert all(name.startswith(("first_", "tvm_rnn_first_ffi_")) for kind, name in symbols if kind == "T")
    assert ["t", "__aeabi_ldivmod"] in symbols
    loaded = re.findall(r"\] (\S+) .* ([A-Z]*A[A-Z]*) +\d+ +\d+ +\d+$", native.llvm("readelf", "-S", archives[0]), re.M)
    assert {(name.split(".")[1], flags) for name, flags in loaded} == {("text", "AX"), ("rodata", "A")}
    if core in firmware.FPUS:
        code = firmware.quietly("arm-none-eabi-objdump", "-d", archives[0], folder=tmp_path)
        assert ".f32" in code
        assert ".f64" not in code

    with tvm_rnn.load(tvm_rnn.build(model, tmp_path / "host.so")) as net:
        expected = np.tile(net.run({"x": X, "k": K})["y"].ravel(), 2)
    for compiler in "gcc", "clang":
        for fpu in [None, "fpv5-d16"] if core == "cortex-m7" else [None]:
            program = firmware.link(core, tmp_path, TWO_MODELS, *archives, compiler=compiler, fpu=fpu)
            if core in firmware.BOARDS:
                found = np.float32(firmware.boot(core, program).split()) / 1000
                np.testing.assert_allclose(found, expected, atol=1.1e-3)


HELPERS = """
#include "%s"
static char memory[400], model[400];
static void fill(void) { for (int i = 0; i < 400; i++) ((volatile char *)memory)[i] = model[i] = i %% 251; }
static int agree(void) { for (int i = 0; i < 400; i++) if (memory[i] != model[i]) return 0; return 1; }
static void check_copy(void (*copy)(char *, const char *, size_t), int to, int from, int size) {
  fill();
  for (int i = 0; i < size; i++) ((volatile char *)model)[to + i] = (from + i) %% 251;
  copy(memory + to, memory + from, size);
  CHECK(agree());
}
static const int64_t divisions[][4] = {%s};
int main(void) {
  *(volatile uint32_t *)0xE000ED14 |= 8;  // an unaligned access now faults
  for (int size = 0; size < 150; size++)
    for (int to = 0; to < 9; to++) {
      for (int from = 0; from < 9; from++) {
        check_copy(__aeabi_memcpy, to, from + 200, size);
        check_copy(__aeabi_memmove, to, from, size);
      }
      fill();
      for (int i = 0; i < size; i++) ((volatile char *)model)[to + i] = 0xA5;
      __aeabi_memset(memory + to, size, 0x7A5);
      CHECK(agree());
    }
  for (size_t i = 0; i < sizeof divisions / sizeof *divisions; i++) {
    volatile int64_t a = divisions[i][0], b = divisions[i][1];
    CHECK(a / b == divisions[i][2] && a %% b == divisions[i][3]);
  }
  return 0;
}"""


@pytest.mark.parametrize("core", ["cortex-m4", "cortex-m55"])
@pytest.mark.quick
def test_copies_and_division_are_right_at_any_alignment_and_size(core, tmp_path):
    sizes = [1, 3, 2**31, 2**32 - 1, 2**32, 2**44, 10**18 + 7, 2**63 - 1]
    values = [*sizes, *(-size for size in sizes)]
    rows = [(a, b, abs(a) // abs(b) * (-1 if a * b < 0 else 1)) for a in [0, *values] for b in values]
    table = ", ".join(f"{{{a}LL, {b}LL, {quotient}LL, {a - quotient * b}LL}}" for a, b, quotient in rows)
    source = HELPERS % (Path(bare.__file__).with_name("helpers.c"), table)
    firmware.boot(core, firmware.link(core, tmp_path, source, "--gc-sections", compiler="clang"))


@pytest.mark.slow
@pytest.mark.parametrize("swappable", [False, True])
def test_the_flash_is_what_a_linker_keeps(swappable, tmp_path):
    layer = Layer("GRU", 8, 32)
    path = tvm_rnn.build(layer.model, tmp_path / "filter.a", "cortex-m7", swappable=swappable)
    memory = library.read(path).manifest["memory"]
    functions = re.findall(r"^(?!typedef)\w.*\b(filter_\w+)\(", path.with_suffix(".h").read_text(), re.MULTILINE)

    def linked(*used):
        options = "-Wl,--gc-sections", *(f"-Wl,--require-defined={name}" for name in used)
        program = firmware.link("cortex-m7", tmp_path, "int main(void) { return 0; }", *options, path)
        return firmware.sections(program), program.read_bytes()

    (empty, _), (lean, without_texts), (whole, with_texts) = linked(), linked("filter_run"), linked(*functions)
    assert whole[".weights"] == lean[".weights"] == (memory["weights"], 0x100000)
    assert memory["weights"] > 4 * 96 * 40
    assert whole[".text"][0] - empty[".text"][0] == pytest.approx(memory["code"], abs=32)  # alignment
    assert memory["flash"] == memory["code"] + memory["weights"]
    assert not whole[".data"][0] + whole[".bss"][0]
    assert b"too small" in with_texts
    assert b"too small" not in without_texts
    assert b"stream_refusal" not in with_texts


@pytest.mark.slow
def test_the_commands_print_flash_and_ram(tmp_path, capsys):
    model, path = str(onnx_models.gru_and_dense(tmp_path / "m.onnx", hidden=80)), str(tmp_path / "model.a")
    printed = []
    for command in ["build", model, "-o", path], ["inspect", model]:
        assert main([*command, "--target", "cortex-m55"]) == 0
        printed.append(capsys.readouterr().out)
    assert main(["inspect", path, "--json"]) == 0
    memory = json.loads(capsys.readouterr().out)["memory"]
    assert memory["ram"] == memory["workspace"] + memory["state"] + memory["stack"]
    for text in printed:
        assert f"flash: {memory['flash']:,} bytes" in text
        assert re.search(f"RAM: {memory['ram']:,} bytes .* for a call with T=1", text)
    assert "the weights take most of the flash" in printed[0]


def test_a_shared_library_is_refused(tmp_path):
    with pytest.raises(tvm_rnn.Error, match=r"cortex-m4, which loads no shared library: expected an archive"):
        tvm_rnn.build(Layer("GRU", 2, 4).model, tmp_path / "net.so", "cortex-m4")


@pytest.mark.parametrize("core", firmware.BOARDS)
def test_the_example_boots_and_agrees_with_the_host(core, tmp_path):
    options = "--toolchain", firmware.EXAMPLE / "toolchain.cmake", f"-DCORE={core}", f"-DPYTHON={sys.executable}"
    firmware.quietly("cmake", "-S", firmware.EXAMPLE, "-B", ".", *options, folder=tmp_path)
    firmware.quietly("cmake", "--build", ".", folder=tmp_path)
    command = ["cmake", "--build", tmp_path, "--target", "run"]
    printed = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=True, timeout=120).stderr
    model = runpy.run_path(str(firmware.EXAMPLE / "build_model.py"))["model"]
    frames = np.float32(np.arange(80) % 13 - 6).reshape(10, 1, 8) / 8
    with tvm_rnn.load(tvm_rnn.build(model, tmp_path / "host.so", outputs=["y"])) as net:
        np.testing.assert_allclose(np.float64(printed.split()) / 1e6, net.run({"x": frames})["y"].ravel(), atol=3e-6)
