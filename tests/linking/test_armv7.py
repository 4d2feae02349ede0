"""32-bit ARM. Its families are in test_families.py, and the frameworks' vectors in test_compat.py."""

import re

import numpy as np
import pytest

import tvm_rnn
from tests.frontends import test_onnx
from tests.linking.test_c_interface import everything
from tests.support import native, onnx_models
from tests.support.reference import Layer, assert_close
from tvm_rnn.cli import main

pytestmark = pytest.mark.slow

A7, A8 = "emulator:cortex-a7", "emulator:cortex-a8"
MATHS = r"\b(exp|log|tanh|sin|cos|floor|round|nearbyint|rint|trunc|fmod|fma|sqrt|pow|fmin|fmax)f?\b"


@pytest.mark.parametrize(("device", "precision", "error"), [(A8, "fp32", 1e-5), (A7, "fp16", 1e-2), (A8, "int8", 0.1)])
def test_every_layer_against_guard_pages(device, precision, error, guarded, compiled):
    rng = np.random.default_rng(0)
    inputs = {"x": rng.integers(0, 5, (11, 19)), "lengths": rng.integers(0, 12, 19)}
    found = guarded(everything(), device, inputs, precision=precision)
    assert_close(found, compiled(everything(), precision=precision).run(inputs), atol=error)
    code = native.disassembly(guarded.library)
    assert re.search(r"vmla\.f32\s+q", code)
    assert re.search(r"vrecps\.f32\s+q", code)
    assert not re.search(MATHS, native.llvm("nm", guarded.library))
    assert not re.search("vfma" if device == A8 else "<unknown>", code)
    assert precision == "int8" or "vdiv" not in code  # int8 divides once for each block's scale


@pytest.mark.parametrize("family", ["CONVOLUTIONS", "ORDINARY"])
def test_other_kernels(family, guarded, tmp_path):
    weights = test_onnx.CONVOLUTION_WEIGHTS if family == "CONVOLUTIONS" else test_onnx.ORDINARY_WEIGHTS
    model = onnx_models.read(tmp_path, getattr(test_onnx, family), **weights)
    inputs = onnx_models.random_inputs(model, N=3, L=11)
    assert_close(guarded(model, A8, inputs), model.reference()[1](inputs), atol=1e-4)
    assert not re.search(MATHS, native.llvm("nm", guarded.library))


@pytest.mark.parametrize(("device", "target"), [(A8, "armv7"), ("local", "x86-64")])
def test_rounding_without_an_instruction_for_it(device, target, compiled, tmp_path):
    text = """(float[N] x) => (float[N] a, float[N] b, float[N] c, float[N] d) {
        a = Round(x)  b = Floor(x)  c = Ceil(x)  d = Sin(x)
    }"""
    x = np.float32([0, 0.3, 0.5, 1.5, 2.5, 7, 2**22 + 0.5, 2**23 - 0.5, 2**23 + 1, 3e38, np.inf, np.nan])
    x = np.concatenate([x, -x])
    found = compiled(onnx_models.read(tmp_path, text), device, target=target).run({"x": x})
    for name, function in zip("abc", (np.rint, np.floor, np.ceil), strict=True):
        assert found[name][~np.isnan(x)].tobytes() == function(x[~np.isnan(x)]).tobytes()
        assert np.isnan(found[name][np.isnan(x)]).all()
    np.testing.assert_allclose(found["d"][abs(x) < 1e7], np.sin(x[abs(x) < 1e7].astype(np.float64)), atol=1e-6)
    assert not re.search(MATHS, native.llvm("nm", tmp_path / "model0.so"))


@pytest.mark.parametrize("width", [2, 3, 6])
def test_activations_that_fill_no_whole_register(width, compiled, tmp_path):
    shape = f"float[5, {width}]"
    text = f"({shape} x, float[{width}] b) => ({shape} y) {{ a = Add(x, b) t = Tanh(a) y = Sigmoid(t) }}"
    model = onnx_models.read(tmp_path, text)
    inputs = onnx_models.random_inputs(model)
    assert_close(compiled(model, A8).run(inputs), model.reference()[1](inputs))


def test_sizes_beyond_32_bits_are_refused(tmp_path):
    """At 2^22 rows the tensors wrap to nothing in 32 bits. Before that, their sum passes 2 GB."""
    tvm_rnn.build(Layer("LSTM", 1, 256).model, tmp_path / "net.so", "armv7")
    (tmp_path / "app.c").write_text("""
    #include <stdio.h>
    #include "net.h"
    int main(void) {
      float any[64];
      for (int bits = 0; bits < 40; bits++) {
        net_dims dims = {1, INT64_C(1) << bits};
        int code = net_run(&dims, &(net_inputs){any}, &(net_outputs){any}, NULL, any, sizeof any);
        printf("%zu %zu %d\\n", net_workspace_size_for(&dims, &(net_outputs){0}), net_state_size(&dims), code);
      }
    }""")
    native.compile_c(A7, tmp_path, "app.c", "net.so", "-Wl,-rpath,.", "-o", "app")
    sizes, states, codes = np.array(native.execute(A7, tmp_path / "app").split(), np.int64).reshape(-1, 3).T
    fitting = np.count_nonzero(sizes)
    assert (np.diff(sizes[:fitting]) > 0).all()
    assert 2**30 <= sizes.max() < 2**31
    assert not states[20:].any()
    assert (codes[:fitting] == 4).all()
    assert (codes[21:] == 3).all()


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx_models.gru_and_dense("m.onnx")
    np.savez("in.npz", x=np.ones((4, 1, 10)))
    for line in "build m.onnx -o m.so", "run m.so --input in.npz -o out.npz", "verify m.onnx m.so":
        assert main([*line.split(), "--device", A7]) == 0
    assert "for cortex-a7 (armv7, linux)" in capsys.readouterr().out
    for line, reason in [
        (f"tune m.onnx --device {A7}", "no 32-bit wheels"),
        (f"bench m.so --device {A7}", "to estimate its time: expected aarch64"),
        (f"verify m.onnx m.so --device {A8}", "needs vfp4"),
        ("verify m.onnx m.so", "runs on emulator:cortex-a7"),
    ]:
        assert main(line.split()) != 0
        assert reason in capsys.readouterr().err


def test_a_stream_of_an_android_library(compiled, tmp_path):
    layer = Layer("GRU", 5, 9)
    net = compiled(layer.model, A8, target="armeabi-v7a", threads=2)
    stream, x = net.stream(), layer.random_inputs(6, 2)["x"]
    first, saved = stream.run({"x": x[:2]})["y"], stream.state
    stream.run({"x": x})
    stream.state = saved
    assert_close({"y": np.vstack([first, stream.run({"x": x[2:]})["y"]])}, {"y": layer(x)["y"]})
    described = native.llvm("readelf", "--file-header", "--arch-specific", "--dyn-syms", tmp_path / "model0.so")
    assert "0x5000200" in described  # EABI 5, with floats passed in integer registers
    assert "AAPCS VFP" not in described
    assert re.findall(r"UND (\w+)", described) == ["getauxval"]


def test_a_maximum_of_doubles(compiled, tmp_path):
    model = onnx_models.read(tmp_path, "(double[3, 20] x) => (double[] y) { y = ReduceMax<axes = [1]>(x) }")
    x = np.arange(60.0).reshape(3, 20)
    x[1, 3] = np.nan
    np.testing.assert_array_equal(compiled(model, "emulator:cortex-a7").run({"x": x})["y"], [[19], [np.nan], [59]])
