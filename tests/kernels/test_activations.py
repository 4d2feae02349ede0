"""The activations on 32-bit cores, which have approximations and reciprocals of their own."""

import numpy as np
import pytest

from tests.support import onnx_models
from tvm_rnn import layers


@pytest.mark.parametrize("device", [f"emulator:cortex-{core}" for core in ("a8", "m4", "m7", "m55")])
def test_activations_are_accurate_and_saturate_exactly(device, compiled, tmp_path):
    grid = *np.linspace(-40, 40, 80001), *np.linspace(-100, 100, 40001)
    x = np.float32([*grid, np.inf, -np.inf, 3e38, -3e38, 1e-20, np.nan])
    text = "(float[N] x) => (float[N] t, float[N] s) { t = Tanh(x) s = Sigmoid(x) }"
    found = compiled(onnx_models.read(tmp_path, text), device).run({"x": x})
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(found["t"], np.tanh(x.astype(np.float64)), rtol=1e-6)
        np.testing.assert_allclose(found["s"], 1 / (1 + np.exp(-x.astype(np.float64))), rtol=1e-6, atol=1e-37)
    assert set(abs(found["t"][abs(x) >= 10])) == {np.nanmax(abs(found["t"]))} == {1}

    net = compiled(layers.LSTM(np.zeros((20, 1)), np.zeros((20, 5)), np.repeat([-30.0, 30, 1, 30], 5)), device)
    c0 = np.float32([[[1e-6, -0.3, 0, 7, -20]]])
    np.testing.assert_array_equal(net.run({"x": np.zeros((1000, 1, 1)), "c0": c0})["c_n"], c0)
