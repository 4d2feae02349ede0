"""Products with one or two columns, and narrow cells over many sequences."""

import numpy as np
import pytest

import tvm_rnn
from benchmarks.suite import Row
from tests.kernels.test_families import device_of
from tests.support import onnx_models
from tests.support.reference import assert_close
from tvm_rnn import layers
from tvm_rnn.runtime import library
from tvm_rnn.schedules.weights.formats import FORMATS

CORES = ["host", "x86-64-v2", "cortex-a53", "cortex-a55", "cortex-a76", "cortex-a8", "cortex-m7", "cortex-m55"]


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize(("columns", "depth", "precision"), [(1, 35, "fp32"), (2, 1109, "int8")])
def test_the_depth_in_the_lanes_against_guard_pages(core, columns, depth, precision, guarded):
    """Fifteen rows take tiles of every height. The infinity lies where the last two vectors overlap."""
    rng = np.random.default_rng(0)
    weight, bias, x = (rng.uniform(-1, 1, shape).astype("f") for shape in ((columns, depth), columns, (15, 1, depth)))
    y = guarded(layers.Dense(weight, bias), device_of(core), {"x": x}, core, precision=precision)["y"]
    assert library.read(guarded.library).manifest["layers"][0]["choices"]["input.lanes"] == "depth"
    rounded = FORMATS[precision].fitted(weight).rounded(weight)
    np.testing.assert_allclose(y, x.astype(float) @ rounded.T + bias, atol=2e-5)
    x[3, 0, -4], x[9, 0, 0] = np.inf, np.nan
    with tvm_rnn.load(guarded.library, device_of(core)) as net:
        np.testing.assert_allclose(net.run({"x": x})["y"], x.astype(float) @ rounded.T + bias, atol=2e-5)


@pytest.mark.parametrize("core", ["host", "cortex-a55", "cortex-a8"])
def test_a_narrow_convolution_with_an_epilogue(core, guarded, tmp_path):
    model = onnx_models.read(
        tmp_path,
        """(float[1, 23, 21] x, float[1, 2, 21] r) => (float[1, 2, 21] y) {
            c = Conv<pads = [1, 1]>(x, W, B)  p = Relu(c)  s = Mul(p, S)  y = Add(s, r) }""",
        W=(2, 23, 3),
        B=(2,),
        S=(2, 1),
    )
    rng = np.random.default_rng(0)
    inputs = {name: rng.normal(size=(1, width, 21)).astype("f") for name, width in (("x", 23), ("r", 2))}
    assert_close(guarded(model, device_of(core), inputs, core), model.reference()[1](inputs), atol=1e-5)
    assert library.read(guarded.library).manifest["layers"][0]["choices"]["input.lanes"] == "depth"


@pytest.mark.parametrize("core", ["host", "cortex-a55", "cortex-a8"])
def test_a_prime_number_of_sequences_goes_through_the_gates_in_groups(core, guarded, tmp_path):
    row = Row("bands", "GRU", 5, 7, 3, batch=11, reset_before=core != "host")
    model, feeds = tvm_rnn.read(row.write_onnx(tmp_path)), row.feeds()
    assert_close(guarded(model, device_of(core), feeds, core), model.reference()[1](feeds))
