"""Products that skip the zero blocks of pruned matrices."""

import numpy as np
import pytest

import tvm_rnn
from tests.conftest import Choosing
from tests.kernels.test_convolutions import agree
from tests.kernels.test_families import device_of
from tests.kernels.test_grids import GRIDS, Products, on_grid
from tests.support import onnx_models
from tests.support.reference import Layer, assert_close
from tvm_rnn import layers
from tvm_rnn.cli import main
from tvm_rnn.model import products
from tvm_rnn.ops.linear import Linear
from tvm_rnn.runtime import library
from tvm_rnn.schedules.settings import Choices

BLOCKS = [(8, 4), (4, 4), (16, 1)]
slow = pytest.mark.slow


def uniform(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def pruned(weight, block, density=0.25):
    counts = [-(-size // each) for size, each in zip(weight.shape, block, strict=True)]
    kept = np.random.default_rng(counts).permutation(np.prod(counts)).reshape(counts) < density * np.prod(counts)
    return weight * np.kron(kept, np.ones(block, bool))[: len(weight), : weight.shape[1]]


def blocks_of(path):
    choices = (layer["choices"] for layer in library.read(path).manifest["layers"])
    return [option for own in choices for name, option in own.items() if name.endswith(".blocks")]


@pytest.fixture
def skipping(monkeypatch):
    """Small matrices take their best blocks even where that is slower, or none once `wanted` is false."""
    pick = Choices.pick

    def forced(self, name, default, options):
        if name.endswith(".blocks"):
            default = next(option for option in options if (option != "dense") == forced.wanted)
        return pick(self, name, default, options)

    forced.wanted = True
    monkeypatch.setattr(Choices, "pick", forced)
    return forced


class Rows(Products):
    """Layers take turns at one row and at several."""

    def input_shapes(self):
        return {"one": [1, 107], "several": [9, 107]}

    def trace(self, graph):
        xs = [graph.input(name, shape) for name, shape in graph.declare(self.input_shapes()).items()]
        graph.outputs = {f"y{n}": products.linear(xs[n % 2], layer) for n, layer in enumerate(self.layers)}


@pytest.mark.parametrize(
    ("core", "precision"),
    [
        ("haswell", "int8"),
        ("cortex-a76", "fp32"),
        *((core, precision) for core in ("cortex-m4", "cortex-m55") for precision in ("fp32", "fp16", "int8")),
        *(pytest.param(core, "fp32", marks=slow) for core in ("host", "cortex-a53", "cortex-a8")),
        *(
            pytest.param(core, "fp16", marks=slow)
            for core in ("host", "cortex-a53", "cortex-a55", "cortex-a76", "cortex-a7")
        ),
        *(
            pytest.param(core, "int8", marks=slow)
            for core in (
                "host",
                "x86-64-v2",
                "cortex-a53",
                "cortex-a55",
                "cortex-a710",
                "aarch64,cortex-a76",
                "cortex-a8",
            )
        ),
    ],
)
def test_skipping_blocks_equals_the_dense_product_against_guard_pages(core, precision, guarded, skipping):
    """No size is a multiple of a block, one strip is empty, and one row is not finite."""
    weight, feeds = uniform(75, 107), {"one": uniform(1, 107), "several": uniform(9, 107)}
    weight[16:32], feeds["several"][4, 50] = 0, np.nan
    uneven = weight * np.where(np.arange(107) < 32, np.float32(0.01), 1)  # in int8, it needs a scale for each block
    model = Rows([Linear(pruned(matrix, block), uniform(75)) for matrix in (weight, uneven) for block in BLOCKS])
    (found,) = guarded.each(model, device_of(core), [feeds], core, precision=precision)
    assert [block == "dense" for block in blocks_of(guarded.library)] == [False] * 6
    skipping.wanted = False
    (expected,) = guarded.each(model, device_of(core), [feeds], core, precision=precision)
    assert np.isnan(found["y1"][4]).all()
    sums_halves = precision == "fp16" and core in ("cortex-a55", "cortex-a76", "cortex-m55")
    assert_close(found, expected, atol=8e-3 if sums_halves else 1e-5)


@pytest.mark.parametrize("core", ["haswell", "cortex-a53", "cortex-a55", "cortex-a8", "cortex-m7", "cortex-m55"])
def test_a_quantised_files_grid_is_met_exactly(core, guarded, skipping):
    stored, x = np.rint(127 * uniform(75, 107)), 10 * uniform(3, 107)
    stored[0], stored[1], x[1, :64], x[2, :64] = -128, 127, -9.3, 8.1
    weight, blocks = stored * np.abs(uniform(75, 1)) / 100, zip(GRIDS.items(), 2 * BLOCKS, strict=False)
    dense = {name: Linear(pruned(weight, block), uniform(75), grid) for (name, grid), block in blocks}
    found = guarded(Products(dense), device_of(core), {"x": x}, core, precision="int8")
    assert [block == "dense" for block in blocks_of(guarded.library)] == [False] * len(GRIDS)
    for name, layer in dense.items():
        expected = on_grid(x.astype(float), layer.grid) @ layer.weight.T + layer.bias
        np.testing.assert_allclose(found[name], expected, 1e-5, 3e-5, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "units", "options", "where"),
    [
        ("GRU", 48, {"reset_after": False}, "emulator"),
        ("LSTM", 42, {"projection": 30, "bidirectional": True}, "local"),
        ("RNN", 50, {}, "local"),
    ],
)
def test_cells_whose_gates_differ_in_density_and_keep_their_diagonals(kind, units, options, where, guarded, skipping):
    layer = Layer(kind, 37, units, **options)
    for matrix in (matrix for name, both in layer.weights.items() if "weight" in name for matrix in both):
        for gate, density in zip(np.split(matrix, max(len(matrix) // units, 1)), (0.3, 0.1, 0.5, 0), strict=False):
            gate[:] = np.where(np.eye(*gate.shape), gate, pruned(gate, (8, 4), density))
    feeds = layer.random_inputs(4, 3, lengths=True)
    assert_close(guarded(layer.model, where, feeds), layer(**feeds))
    assert len(blocks_of(guarded.library)) >= 2 and "dense" not in blocks_of(guarded.library)


@pytest.mark.parametrize("device", ["local", "emulator", "emulator:cortex-m55"])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_with_its_epilogue(groups, device, tmp_path, guarded, skipping):
    text = f"""(float[1, 32, T] x) => (float[] y) {{
        c = Conv<group = {groups}, pads = [1, 1]>(x, W, V)  r = Relu(c)  y = Add(r, x)
    }}"""
    weight = pruned(uniform(32, 96 // groups), (8, 4)).reshape(32, -1, 3)
    model, feeds = onnx_models.read(tmp_path, text, W=weight, V=(32,)), {"x": uniform(1, 32, 21)}
    agree(guarded(model, device, feeds), model, feeds)
    assert blocks_of(guarded.library) not in ([], ["dense"])


def test_threads_share_out_the_strips(compiled):
    weight, x = np.vstack([pruned(uniform(256, 600), (16, 1), density) for density in (0.05, 0.4)]), uniform(1, 1, 600)
    y = compiled(layers.Dense(weight), threads=3, shapes={"x": x.shape}).run({"x": x})["y"]
    np.testing.assert_allclose(y, x @ weight.T, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=slow), pytest.param("fp16", marks=slow), "int8"])
def test_a_quarter_of_the_blocks_take_at_most_two_fifths_of_the_library(precision, tmp_path):
    def size(weight):
        options = {"precision": precision, "shapes": {"x": (1, 1, 768)}}
        return tvm_rnn.build(layers.Dense(weight), tmp_path / "m.so", "aarch64,cortex-a76", **options).stat().st_size

    weight = uniform(768, 768)
    assert max(size(pruned(weight, block)) for block in BLOCKS) <= 0.4 * size(weight)


def test_blocks_are_found_only_where_they_pay_and_inspect_shows_the_density(tmp_path, capsys):
    def found(block, density):
        model = layers.Dense(pruned(uniform(256, 256), block, density))
        return blocks_of(tvm_rnn.build(model, tmp_path / "m.so", "cortex-a76", shapes={"x": (1, 1, 256)}))

    assert found((1, 1), 0.5) == found((8, 4), 0.95) == []
    assert found((4, 4), 0.8) == ["dense"]
    assert [found(block, 0.25) for block in (*BLOCKS, (4, 8))] == [["8x4"], ["4x4"], ["16x1"], ["4x4"]]
    assert library.read(tmp_path / "m.so").manifest["layers"][0]["density"] == 0.25
    main(["inspect", str(tmp_path / "m.so")])
    assert "0.25" in capsys.readouterr().out


def test_a_tuning_record_overrules_the_cost(tmp_path):
    choosing = Choosing(layers.Dense(pruned(uniform(128, 128), (8, 4))), "emulator", shapes={"x": (1, 1, 128)})
    assert choosing.space["single_input.blocks"][0] == "8x4"
    assert blocks_of(choosing.compile({"single_input.blocks": "dense"}, tmp_path / "m.so")) == ["dense"]
