"""What changes where memory is scarce must not change a result. The host stands in for such a machine too."""

import ctypes
import runpy
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tvm_rnn
from benchmarks.networks import Amplifier
from tests.compiler.test_program import Built
from tests.compiler.test_spectra import transforms
from tests.kernels.test_convolutions import EPILOGUES, convolution
from tests.streams.test_narrow import CHUNKS, Tangle, Unpadded, Wide, kinds, traced
from tests.support import onnx_models
from tests.support.onnx_models import random_inputs
from tests.support.reference import Layer, assert_close
from tvm_rnn.model import arithmetic, control, products, reducing, shaping
from tvm_rnn.runtime import library
from tvm_rnn.target import targets
from tvm_rnn.target.description import Target

CORES = ["local", "emulator:cortex-m55", "emulator:cortex-m7"]


@contextmanager
def small_host():
    usual = targets.resolve("host").machine
    with mock.patch.object(Target, "machine", type("Small", (type(usual),), {"is_small": True})(**asdict(usual))):
        yield


@pytest.fixture(params=CORES)
def both(request, compiled):
    """Builds a model for a small machine, and as usual."""

    def build(model, **options):
        if request.param != "local":
            return compiled(model, request.param, **options), compiled(model, **options)
        with small_host():
            small = compiled(model, **options)
        return small, compiled(model, **options)

    torch.manual_seed(0)
    return build


def assert_run_alike(nets, *calls):
    for inputs in calls:
        assert_close(*(net.run(inputs) for net in nets), atol=2e-5, rtol=1e-5)


def assert_stream_alike(nets, calls):
    streams = [net.stream() for net in nets]
    for inputs in calls:
        assert_close(*(stream.run(inputs) for stream in streams), atol=2e-5)
    assert_close(*(stream.state for stream in streams), atol=2e-5)
    return streams


@pytest.mark.parametrize("shapes", [None, {"x": (7, 9, 40)}], ids=["free", "fixed"])
def test_ragged_batches_of_recurrent_layers(both, shapes):
    layer = Layer("LSTM", 40, 37, bidirectional=True, projection=21)
    assert_run_alike(both(layer.model, shapes=shapes), *(layer.random_inputs(7, 9, n, n) for n in (True, False)))


def test_embedding_and_narrow_layers_that_take_several_steps_together(both):
    table = np.random.default_rng(0).normal(size=(11, 7)).astype(np.float32)
    nets = both(tvm_rnn.Sequential(tvm_rnn.layers.Embedding(table), Layer("GRU", 7, 5).model))
    assert_stream_alike(nets, [{"x": np.arange(2 * steps).reshape(steps, 2) % 11} for steps in (1, 50, 3)])


@pytest.mark.parametrize(
    ("channels", "width", "taps", "groups"),
    [(17, 19, [3, 3], 1), (6, 4, [2, 5], 2), (19, 19, [3, 3], 19)],
    ids=["plain", "grouped", "depthwise"],
)
def test_convolutions(both, tmp_path, channels, width, taps, groups):
    model = convolution(tmp_path, channels, width, taps, groups, then=EPILOGUES[4], pads=[1, 1, 0, 2])
    assert_run_alike(both(model), random_inputs(model, N=2, A=5, B=13), random_inputs(model, N=1, A=3, B=3))


def test_fourier_transforms(both, tmp_path):
    model = transforms(tmp_path, [("rfft", 128), ("irfft", 60), ("fft", 17)])
    assert_run_alike(both(model), random_inputs(model, N=2))


@pytest.mark.parametrize("shapes", [None, {"x": (13, 37)}], ids=["free", "fixed"])
def test_formulas_and_loops(both, shapes):
    def function(x):
        def step(number, carried):
            return carried[1], arithmetic.tanh(carried[0] + shaping.select(x, 0, number)), carried[0]

        turned, totals = shaping.transpose(x, [1, 0]), reducing.total(x, [0])
        looped = control.loop(x.graph, x.shape[0], [totals, shaping.select(x, 0, 0)], step)
        return (
            arithmetic.exp(turned),
            reducing.softmax(x, [1]),
            reducing.total(x * x, [0, 1]),
            products.matmul(x, turned),
            *looped,
        )

    x = np.random.default_rng(0).uniform(-1, 1, (13, 37)).astype(np.float32)
    nets = both(Built(function, {"x": ["N", "M"]}), shapes=shapes)
    assert_run_alike(nets, {"x": x}, {"x": -x if shapes else x[:2, :3]})


def test_every_pass_of_a_loop_finds_the_zeros_of_an_absent_input(both):
    def function(x):
        offset = x.graph.input("offset", [9, 9], optional=True)

        def step(_, carried):
            y = reducing.softmax(carried[0] + offset, [0])
            return [products.matmul(y, reducing.running(products.matmul(y, x), "add", 0))]

        return control.loop(x.graph, 3, [x], step)

    x = np.random.default_rng(0).uniform(-1, 1, (9, 9)).astype(np.float32)
    nets = both(Built(function, {"x": [9, 9]}))
    assert_run_alike(nets, {"x": x})
    np.testing.assert_equal(nets[0].run({"x": x}), nets[0].run({"x": x, "offset": 0 * x}))


def amplifier():
    return Amplifier(3, [(3, 2), (2, 101), (15, 1)])


def tangle():
    return Tangle(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("both", "module", "channels", "runs"),
    [
        pytest.param("local", amplifier, 1, 1, marks=pytest.mark.slow),
        ("emulator:cortex-m7", amplifier, 1, 1),
        ("emulator:cortex-m55", tangle, 2, 2),
        ("emulator:cortex-m55", Unpadded, 2, 1),
        ("emulator:cortex-m7", Wide, 40, 0),
    ],
    indirect=["both"],
)
def test_histories_in_rings(both, module, channels, runs):
    x = torch.randn(2, channels, sum(CHUNKS))
    nets = both(traced(module(), x), stream={"x": 2})
    assert kinds(nets[0]).count("narrow") == runs
    assert_stream_alike(nets, [{"x": chunk.numpy()} for chunk in x.split(CHUNKS, 2)])
    assert_run_alike(nets, {"x": x[..., :200].numpy()})


@pytest.mark.slow
def test_chunks_of_any_length(both):
    class Framed(nn.Module):
        def __init__(self):
            super().__init__()
            self.frames, self.samples = nn.Conv1d(1, 5, 16, 8), nn.ConvTranspose1d(5, 1, 16, 8)

        def forward(self, x):
            return self.samples(functional.elu(self.frames(x)))

    x = torch.randn(1, 1, 96)
    nets = both(traced(Framed(), x), stream={"x": 2}, any_chunk=True)
    streams = assert_stream_alike(nets, [{"x": chunk.numpy()} for chunk in x.split([3, 30, 1, 62], 2)])
    assert_close(*(stream.flush() for stream in streams))
    assert_run_alike(nets, {"x": x.numpy()})


def cache(folder, last="y = Tanh(r)", rows=64):
    """Overwrites two rows of a large state, one after the other."""
    text = f"""(float[1, 32] x, float[{rows}, 32] old) => (float[1, 32] y, float[{rows}, 32] new) {{
        p = Gather(old, third)  m = Add(p, x)  q = MatMul(m, W)  half = ScatterND(old, second, q)
        r = ReduceSum(half, zero)  s = Sin(r)  new = ScatterND(half, fourth, s)  {last}
    }}"""
    places = {"zero": [0], "second": [[1]], "third": [3], "fourth": [[3]]}
    return onnx_models.read(folder, text, **places, table=(4, 32), W=(32, 32))


def test_a_state_that_changes_in_place(both, tmp_path):
    model = cache(tmp_path)
    nets, first = both(model, carry={"new": "old"}), random_inputs(model)
    for start in first, {"x": first["x"]}:
        assert_stream_alike(nets, [start, {"x": -first["x"]}, {"x": first["x"]}])
        assert_run_alike(nets, start)


def test_a_loop_changes_its_state_in_place(both, tmp_path):
    model, x = tvm_rnn.layers.Scan(cache(tmp_path), {"new": "old"}), np.random.default_rng(0).random((6, 1, 32), "f")
    nets = both(model, stream={"x": 0}, outputs=["y"])
    assert_stream_alike(nets, [{"x": x[:1], "old": x[0].repeat(64, 0)}, {"x": x[1:4]}, {"x": x[4:]}])


def test_a_call_that_is_refused_after_the_overwriting_leaves_the_state_alone(both, tmp_path):
    last = "t = Gather(new, zero)  u = Add(t, x)  v = ReduceMax<keepdims = 0, axes = [1]>(u)  i = Cast<to = 7>(v)"
    net, _ = both(cache(tmp_path, f"{last}  y = Gather(table, i)"), carry={"new": "old"})
    stream, x = net.stream(), np.ones((1, 32), np.float32)
    stream.run({"x": x})
    before = stream.state
    with pytest.raises(tvm_rnn.Error, match="below 4"):
        stream.run({"x": 9 * x})
    np.testing.assert_equal(stream.state, before)


def functions_of(model, path, **options):
    """The C interface of a library for a small machine."""
    with small_host():
        loaded = ctypes.CDLL(str(tvm_rnn.build(model, path, **options)))
    return lambda name: getattr(loaded, f"{path.stem}_{name}")


def test_a_state_is_held_once_and_a_run_without_one_brings_room_for_it(tmp_path):
    model = cache(tmp_path)
    c, inputs = functions_of(model, tmp_path / "cache.so", carry={"new": "old"}), random_inputs(model)
    size, state_size = c("workspace_size")(None), c("state_size")(None)
    assert size < 1024 < inputs["old"].nbytes < state_size
    found = {name: np.zeros_like(x) for name, x in zip(("y", "new"), inputs.values(), strict=True)}
    pointers = [(ctypes.c_void_p * 2)(*(x.ctypes.data for x in each.values())) for each in (inputs, found)]
    room = np.full(size + state_size + 128, 255, np.uint8)

    def run(start, size):
        return c("run")(None, *pointers, None, room[start:].ctypes, ctypes.c_size_t(size))

    c("error").restype = ctypes.c_char_p
    assert b"needs cache_state_size more bytes" in c("error")(run(0, size + state_size - 1))
    for start in range(0, 64, 4):
        assert run(start, size + state_size) == 0
        assert_close(found, model.reference()[1](inputs))
        assert (room[start + size + state_size :] == 255).all()


def memory_of(model, folder, core, **options):
    return library.read(tvm_rnn.build(model, folder / "model.a", core, **options)).manifest["memory"]


def test_a_loop_holds_its_state_once(tmp_path):
    model = tvm_rnn.layers.Scan(cache(tmp_path), {"new": "old"})
    memory = memory_of(model, tmp_path, "cortex-m4", stream={"x": 0}, outputs=["y"])
    assert memory["workspace"] < 1024 < memory["state"]


def test_one_step_of_a_gru_takes_a_few_kilobytes(tmp_path):
    assert memory_of(Layer("GRU", 128, 128).model, tmp_path, "cortex-m55")["workspace"] < 6 * 1024


@pytest.mark.parametrize(("core", "form"), [("cortex-m55", "any_chunk"), ("cortex-m7", "hops"), ("cortex-m7", "carry")])
def test_gtcrn_fits_in_three_quarters_of_256_kb(core, form, models, tmp_path):
    if form == "carry":
        carry = {f"{name}_cache_out": f"{name}_cache" for name in ("conv", "tra", "inter")}
        memory = memory_of(tvm_rnn.read(models / "gtcrn/gtcrn.onnx"), tmp_path, core, carry=carry)
    else:
        module = runpy.run_path(str(Path(__file__).parents[2] / "examples/denoisers/gtcrn.py"))["GTCRN"]
        model = tvm_rnn.from_torch(module(models / "gtcrn"), (torch.zeros(16_000),))
        memory = memory_of(model, tmp_path, core, stream={"noisy": 0}, any_chunk=form == "any_chunk")
        assert memory["dims"] == {"noisy_0": 256}
    spectrum_in_and_out = 2 * 257 * 8  # which is more than a hop of samples takes
    assert memory["ram"] + spectrum_in_and_out < 192 * 1024
