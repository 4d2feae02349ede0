"""What is particular to Cortex-M's kernels. Its families are in test_families.py, with the other cores'."""

import re

import numpy as np
import pytest

import tvm_rnn
from tests.kernels.test_sparse import blocks_of, pruned, skipping, uniform  # noqa: F401
from tests.support import native, onnx_models
from tests.support.reference import Layer
from tvm_rnn import layers
from tvm_rnn.schedules.weights.formats import FORMATS

M4, M7, M55 = (f"emulator:cortex-m{number}" for number in (4, 7, 55))


@pytest.mark.parametrize("device", [M7, M55])
def test_nothing_is_less_or_greater_than_a_nan(device, compiled, tmp_path):
    x, c, low = np.float32(7 * [np.nan, -1, 0, 0.7, 2]), np.float32(0.7), np.float32(-0.3)
    cases = {
        "Less(x, c)": x < c,
        "LessOrEqual(x, zero)": x <= 0,
        "Greater(low, x)": low > x,
        "GreaterOrEqual(c, x)": c >= x,
        "Equal(x, c)": x == c,
        "IsNaN(x)": np.isnan(x),
        "IsInf(x)": np.isinf(x),
        "Cast<to = 9>(x)": x != 0,
        "Relu(x)": np.maximum(x, 0),
        "Max(c, x)": np.maximum(x, c),
        "Min(x, c)": np.minimum(x, c),
        "Clip(x, low, c)": x.clip(low, c),
        "Exp(x)": np.exp(x),
    }
    outputs = ", ".join(f"{'bool' if y.dtype == bool else 'float'}[N] y{n}" for n, y in enumerate(cases.values()))
    nodes = "zero = Constant<value_float = 0.0>()  low = Constant<value_float = -0.3>()"
    nodes += "".join(f"  y{n} = {node}" for n, node in enumerate(cases))
    model = onnx_models.read(tmp_path, f"(float[N] x, float c) => ({outputs}) {{ {nodes} }}")
    found = compiled(model, device).run({"x": x, "c": c})
    for (node, expected), y in zip(cases.items(), found.values(), strict=True):
        np.testing.assert_allclose(y, expected, rtol=1e-6, err_msg=node)


@pytest.mark.parametrize("device", [M55])
def test_an_integer_that_is_halved_as_a_float(device, compiled, tmp_path):
    """A power does so, to learn whether its exponent is odd."""
    model = onnx_models.read(tmp_path, "(float[3] x, int32[3] n) => (float[3] y) { y = Pow(x, n) }")
    y = compiled(model, device).run({"x": np.float32([-2, -3, 0.5]), "n": np.int32([3, 2, -1])})["y"]
    np.testing.assert_allclose(y, [-8, 9, 2], rtol=1e-6)


def test_heliums_gates_do_not_divide(tmp_path):
    code = native.disassembly(tvm_rnn.build(Layer("LSTM", 8, 8).model, tmp_path / "m.a", "cortex-m55"))
    assert re.search(r"vfms.f32\s+q", code) and "vdiv" not in code


@pytest.mark.parametrize("device", [M4, M55])
def test_integers_keep_their_64_bits_although_indices_do_not(device, compiled, tmp_path):
    text = """(int64[N] x) => (int64[N] hashed, int64[N] total, int64[N] order) {
        zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()  big = Constant<value_int = 2000000011>()
        n = Size(x)  i = Range(zero, n, one)  scaled = Mul(i, big)  sum = Add(scaled, x)  hashed = Div(sum, n)
        total = CumSum(x, zero)  k = Shape(x)  values, order = TopK(x, k)
    }"""
    x = np.random.default_rng(0).integers(2**50, size=37)
    found = compiled(onnx_models.read(tmp_path, text), device).run({"x": x})
    np.testing.assert_array_equal(found["hashed"], (np.arange(37) * 2000000011 + x) // 37)
    np.testing.assert_array_equal(found["total"], x.cumsum())
    np.testing.assert_array_equal(found["order"], np.argsort(-x))
    with pytest.raises(tvm_rnn.Error, match=str(2**32 + 1)):
        compiled(layers.Embedding(np.ones((5, 3))), device).run({"x": [[2**32 + 1]]})


@pytest.mark.parametrize("device", [M7, M55])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_depths_around_a_word_a_vector_and_a_block(device, precision, guarded):
    """Rounding leaves such weights and inputs as they are, so every family must be exact."""
    rng = np.random.default_rng(0)
    for depth in 7, 17, 24, 33, 300:
        weight, x = (rng.integers(-1, 2, shape).astype("f") for shape in ((45, depth), (3, 1, depth)))
        weight[:, 0] = x[..., 0] = 1
        y = guarded(layers.Dense(weight), device, {"x": x}, precision=precision)["y"]
        np.testing.assert_allclose(y, x @ weight.T, atol=2e-5, err_msg=f"depth {depth}")


@pytest.mark.parametrize("device", [M55])
def test_helium_gathers_inputs_beyond_the_reach_of_a_byte(device, guarded, skipping):  # noqa: F811
    for block, depth in ((4, 1), 300), ((4, 4), 1100):
        weight, x = pruned(uniform(24, depth), block), np.sign(uniform(2, 1, depth))
        y = guarded(layers.Dense(weight), device, {"x": x}, precision="int8")["y"]
        assert blocks_of(guarded.library) == ["{}x{}".format(*block)]
        np.testing.assert_allclose(y, x @ FORMATS["int8"].fitted(weight).rounded(weight).T, atol=2e-5)
