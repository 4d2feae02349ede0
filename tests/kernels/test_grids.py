"""Products on the grid that a quantised file gives their inputs."""

import numpy as np
import pytest

from tests.frontends.test_quantised import integers, normal
from tests.kernels.test_families import device_of
from tvm_rnn.model import products
from tvm_rnn.model.source import Model
from tvm_rnn.ops.linear import UNROUNDED, Grid, Linear

GRIDS = {
    "fixed": Grid(2**-5, 20),
    "symmetric": Grid(zero=0),
    "asymmetric": Grid(),
    "shared": Grid(is_shared=True),
    "unrounded": UNROUNDED,
}
CORES = ["haswell", "x86-64-v2", "cortex-a53", "cortex-a55", "cortex-a710", "aarch64,cortex-a76", "cortex-a8"]
CORES += ["cortex-m7", "cortex-m55"]


class Products(Model):
    def __init__(self, layers):
        self.layers = layers

    def input_shapes(self):
        return {"x": [3, 107]}

    def trace(self, graph):
        x = graph.input("x", graph.declare(self.input_shapes())["x"])
        graph.outputs = {name: products.linear(x, layer) for name, layer in self.layers.items()}


def on_grid(x, grid):
    if grid == UNROUNDED:
        return x
    axis = None if grid.is_shared else 1
    low, high = x.min(axis, keepdims=True, initial=0), x.max(axis, keepdims=True, initial=0)
    step = grid.step or (np.maximum(high, -low) / 127 if grid.zero == 0 else (high - low) / 255)
    zero = np.rint(-low / step) - 128 if grid.zero is None else grid.zero
    return ((np.rint(x / step) + zero).clip(-128, 127) - zero) * step


@pytest.mark.parametrize(
    "core", [CORES[0], CORES[3], *(pytest.param(c, marks=pytest.mark.slow) for c in CORES[1:3] + CORES[4:])]
)
def test_every_family_multiplies_a_grid_exactly(core, guarded):
    """The extreme integers meet in pairs, which 16 bits do not hold."""
    stored, x = integers(np.int8, 43, 107), 10 * normal(3, 107)
    stored[0], stored[1], x[1, :64], x[2, :64] = -128, 127, -9.3, 8.1
    weight, bias = stored * np.abs(normal(43, 1)) / 100, normal(43)
    layers = {name: Linear(weight, bias, grid) for name, grid in GRIDS.items()}
    layers["tiny"] = Linear(weight[:5], bias[:5], Grid())  # which is held in float32
    found = guarded(Products(layers), device_of(core), {"x": x}, core, precision="int8")
    for name, layer in layers.items():
        expected = on_grid(x.astype(float), layer.grid) @ layer.weight.T + layer.bias
        np.testing.assert_allclose(found[name], expected, 1e-5, 3e-5, err_msg=name)


def test_a_row_of_zeros_or_with_nan_keeps_to_itself(compiled):
    weight, bias, x = integers(np.int8, 43, 107).astype("f"), normal(43), normal(3, 107)
    x[0], x[1, 5] = 0, -np.nan
    layers = {name: Linear(weight, bias, GRIDS[name]) for name in ("symmetric", "asymmetric")}
    for y in compiled(Products(layers), precision="int8").run({"x": x}).values():
        np.testing.assert_allclose(y[0], bias, atol=1e-20)
        assert np.isnan(y[1]).all() and np.isfinite(y[2]).all()
