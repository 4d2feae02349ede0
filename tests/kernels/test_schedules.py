"""Every choice that tuning can make, threads, and the approximations."""

import itertools
import math
import os
import random
import re

import numpy as np
import pytest

import tvm_rnn
from tests.conftest import Choosing, suffix
from tests.support import boards, onnx_models
from tests.support.reference import Layer, assert_close
from tvm_rnn import layers
from tvm_rnn.compiler import pipeline
from tvm_rnn.compiler.linking.assembly import machine_code
from tvm_rnn.compiler.options import Options
from tvm_rnn.model import products
from tvm_rnn.model.source import Model
from tvm_rnn.runtime import library
from tvm_rnn.schedules.backends.x86 import X86
from tvm_rnn.schedules.weights.formats import FORMATS
from tvm_rnn.target import targets

pytestmark = pytest.mark.slow

EVERY_TILE = bool(os.environ.get("TVM_RNN_EVERY_TILE"))
# Every matrix is large enough to be narrowed and prefetched, and no width is a whole number of vectors.
GRU, LSTM = Layer("GRU", 70, 75, reset_after=False), Layer("LSTM", 70, 75, projection=67)
KERNELS = {"sequence": (GRU, {}), "step": (LSTM, {"x": (1, 1, 70)})}
if EVERY_TILE:
    KERNELS |= {"other_sequence": (LSTM, {}), "other_step": (GRU, {"x": (1, 1, 70)})}


class WithoutLengths(Model):
    """As in a model file: a step is then exactly one row."""

    def __init__(self, model):
        self.layer = model._layer

    def trace(self, graph):
        x = graph.input("x", graph.declare({"x": ["steps", "batch", 70]})["x"])
        graph.outputs = {"y": products.side_by_side(products.recurrent(x, self.layer).sequences[0])}


def cover(space, tried, rng, every_tile, least):
    """Choices that try each option that is not in `tried`, many in each build. The first are the defaults.

    All products are the same code, so they share out the tiles, unless TVM_RNN_EVERY_TILE is set.
    Without `every_tile`, tiles are drawn by the seed for as long as other options are left.
    """

    def key(name, option):
        return "tile" if name.endswith(".tile") and not EVERY_TILE else name, option

    def left(name):
        return [option for option in space[name] if key(name, option) not in tried]

    for number in itertools.count():
        if number >= least and not any(left(name) for name in space if every_tile or not name.endswith(".tile")):
            return
        choices = {}
        for name in sorted(space, key=lambda name: len(space[name])):  # a wide product alone has the widest tiles
            choices[name] = rng.choice(left(name) or space[name]) if number else space[name][0]
            tried.add(key(name, choices[name]))
        yield choices


@pytest.mark.parametrize("device", ["local", "emulator", "emulator:cortex-m7", "emulator:cortex-m55"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_option_gives_the_same_results(kernel, device, tmp_path):
    """Each device tries every option once, at one of the precisions. ARM builds are slow, so their tiles are a seeded
    sample. TVM_RNN_EVERY_TILE=1 tries every option of every product, at every precision and on both devices.
    """
    (layer, shapes), rng, tried = KERNELS[kernel], random.Random(0), set()
    every_tile = device == "local" or EVERY_TILE
    feeds = [layer.random_inputs(*size)["x"] for size in ([(1, 1)] if shapes else [(1, 1), (37, 5), (3, 31)])]
    for precision, tolerance in ("int8", 0.05), ("fp16", 5e-3), ("fp32", 1e-5):
        task = Choosing(WithoutLengths(layer.model), device, precision=precision, shapes=shapes)
        assert ("single_input.streams" if shapes else "chunk") in task.space
        builds = cover(task.space, set() if EVERY_TILE else tried, rng, every_tile, least=2)
        default = None
        for choices in builds if EVERY_TILE or precision == "fp32" else itertools.islice(builds, 2):
            path = task.compile(choices, tmp_path / f"candidate{suffix(device)}")
            assert library.read(path).manifest["layers"][0]["choices"] == choices
            with tvm_rnn.load(path, device) as net:
                found = [net.run({"x": x})["y"] for x in feeds]
            default = default or found
            for x, y, usual in zip(feeds, found, default, strict=True):
                np.testing.assert_allclose(y, layer(x)["y"], atol=tolerance, err_msg=f"{precision} {choices}")
                np.testing.assert_allclose(y, usual, atol=1e-5, err_msg=f"{precision} {choices}")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_every_option_of_an_embedding(precision, device, tmp_path):
    table, ids = np.random.default_rng(0).uniform(-1, 1, (5, 75)).astype(np.float32), np.array([[4, 0, 2]])
    task = Choosing(layers.Embedding(table), device, precision=precision)
    for choices in cover(task.space, set(), random.Random(0), every_tile=True, least=1):
        with tvm_rnn.load(task.compile(choices, tmp_path / "candidate.so"), device) as net:
            np.testing.assert_array_equal(net.run({"x": ids})["y"], FORMATS[precision].rounded(table)[ids])


@pytest.mark.parametrize("units", [5, 20, 130])
def test_the_tiles_of_avx512_on_any_host(units, compiled, monkeypatch):
    """LLVM splits the wide vectors where the host lacks them."""
    monkeypatch.setattr(targets.Target, "machine", X86(16, 32, frozenset()))
    layer = Layer("LSTM", 19, units, projection=min(units - 1, 9))
    inputs = layer.random_inputs(6, 11, lengths=True)
    assert_close(compiled(layer.model).run(inputs), layer(**inputs))


@pytest.mark.parametrize(("inputs", "units", "steps"), [(28, 20, 1), (3, 5, 2)])
def test_small_fixed_layers_that_llvm_inlines_whole(inputs, units, steps, device, compiled):
    layer = Layer("LSTM", inputs, units)
    x = layer.random_inputs(steps, 1)["x"]
    assert_close(compiled(layer.model, device, shapes={"x": x.shape}).run({"x": x}), layer(x))


def test_llvm_is_never_told_that_scratch_cannot_overlap():
    options = Options(targets.resolve("cortex-a55"))
    model = tvm_rnn.Sequential(Layer("LSTM", 3, 20).model, layers.Dense(np.ones((2, 20))))
    kernels, _fused = machine_code(pipeline.prepare(model, options, None).variants[0].functions, options.target)
    assert len(set(re.findall(r"!tbaa (!\d+)", kernels.inspect_source("ll")))) == 1


@pytest.mark.parametrize(("bidirectional", "precision"), [(False, "fp32"), (True, "int8")])
def test_threads_give_the_results_of_one(bidirectional, precision, device, compiled):
    rng, lstm = np.random.default_rng(0), Layer("LSTM", 260, 230, bidirectional=bidirectional)
    dense = layers.Dense(rng.normal(size=(101, 230 * (1 + bidirectional))) / 20)
    model = tvm_rnn.Sequential(layers.Embedding(rng.random((9, 260))), lstm.model, dense)
    one, three = (compiled(model, device, threads=threads, precision=precision) for threads in (1, 3))
    for steps, batch in (1, 1), (4, 1), (2, 2), (5, 40):
        inputs = {"x": rng.integers(0, 9, (steps, batch)), "lengths": rng.integers(steps - 1, steps + 1, batch)}
        assert_close(three.run(inputs), one.run(inputs), atol=1e-6)


def test_a_threaded_net_works_in_a_forked_child(tmp_path):
    library = tvm_rnn.build(layers.Dense(np.ones((600, 600))), tmp_path / "m.so", threads=2)
    program = f"""
import os, signal, numpy, tvm_rnn
net, inputs = tvm_rnn.load({str(library)!r}), {{"x": numpy.ones((4, 1, 600))}}
net.run(inputs)
if not os.fork():
    signal.alarm(20)
    os._exit(int((net.run(inputs)["y"] != 600).any()))
exit(os.wait()[1] != 0)
"""
    with boards.python(program) as process:
        assert process.wait() == 0


SPECIAL = [0, 1, -1, 1e-20, 1e6, -1e6, 3e38, -3e38, np.inf, -np.inf, np.nan]
FUNCTIONS = {  # the exact function, and the absolute and relative error that docs/operators.md promises
    "Tanh": (np.tanh, 4e-7, 0),
    "Sigmoid": (lambda x: 0.5 + 0.5 * np.tanh(x / 2), 2e-7, 0),
    "Exp": (np.exp, 2e-38, 2e-7),
    "Log": (np.log, 0, 3e-7),
    "Erf": (np.vectorize(math.erf), 7e-7, 0),
    "Sin": (np.sin, 3e-7, 0),
    "Cos": (np.cos, 3e-7, 0),
    "Atan": (np.arctan, 0, 5e-7),
    "Relu": (lambda x: np.maximum(x, 0), 0, 0),
}


def test_error_bounds_of_the_approximations(tmp_path, device, compiled):
    outputs = ", ".join(f"float[] {name}_y" for name in FUNCTIONS)
    nodes = "\n".join(f"{name}_y = {name}(x)" for name in FUNCTIONS)
    net = compiled(onnx_models.read(tmp_path, f"(float[N, 16] x) => ({outputs}) {{ {nodes} }}"), device)
    count = 2**21 if device == "local" else 2**15
    x = np.resize(
        [*SPECIAL, *np.linspace(-90, 90, count // 8), *np.linspace(-18, 18, count // 8 * 7 - 11)], (count // 16, 16)
    )
    large = np.random.default_rng(0).uniform(-1, 1, (2, count // 128, 16))  # at every scale, and evenly, up to 1e6
    x = np.concatenate([x, np.sign(large[0]) * 1e6 ** np.abs(large[0]), 1e6 * large[1]]).astype(np.float32)
    found = net.run({"x": x})
    for name, (function, absolute, relative) in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64))
        expected[expected > np.finfo(np.float32).max] = np.inf
        tested = ~(np.abs(x) > 1e6) if name in ("Sin", "Cos") else slice(None)
        np.testing.assert_allclose(
            found[f"{name}_y"][tested], expected[tested], atol=absolute, rtol=relative, err_msg=name
        )
    assert (np.nanmin(found["Tanh_y"]), np.nanmax(found["Tanh_y"])) == (-1, 1)
    assert (np.nanmin(found["Sigmoid_y"]), np.nanmax(found["Sigmoid_y"])) == (0, 1)


def test_powers_and_nested_functions(tmp_path, device, compiled):
    text = """(float[8] x, float[8] y) => (float[] a, float[] b, float[] c) {
        a = Pow(x, y)
        b = Pow(x, three)
        soft = Softplus(x)
        c = Tanh(soft)
    }"""
    x, y = np.float32([2, -2, -2, -2, 0, 0, 0.3, 7]), np.float32([0.5, 3, 2, 0.5, 0, 2, -1.7, 0])
    with np.errstate(invalid="ignore"):
        expected = {"a": x**y, "b": x**3, "c": np.tanh(np.logaddexp(x, 0))}
    assert_close(
        compiled(onnx_models.read(tmp_path, text, three=np.float32(3)), device).run({"x": x, "y": y}),
        expected,
        1e-6,
        1e-6,
    )
