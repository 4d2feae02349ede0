"""Remainders, large angles, long sums and tiny epsilons, compiled and folded."""

import math
import platform

import numpy as np
import pytest

from tests.conftest import TARGETS
from tvm_rnn.model import arithmetic, composites, products, reducing, shaping, windows
from tvm_rnn.model.graph import Graph
from tvm_rnn.model.source import Model
from tvm_rnn.ops.windows import Window

LARGEST = np.finfo(np.float32).max


class Formulas(Model):
    """`outputs` gives a dict of tensors, from inputs of these shapes."""

    def __init__(self, outputs, **shapes):
        self.outputs, self.shapes = outputs, shapes

    def trace(self, graph):
        inputs = [graph.input(name, shape) for name, shape in graph.declare(self.shapes).items()]
        graph.outputs.update(self.outputs(*inputs))


@pytest.fixture(
    params=[
        *((device, TARGETS[device]) for device in ("local", "emulator", "emulator:cortex-a7")),
        *((f"emulator:{core}", core) for core in ("cortex-m4", "cortex-m55")),
        ("local", "x86-64"),
    ],
    ids=lambda pair: pair[1],
)
def results(request, compiled):
    """Gives what the library computes, and then what the builder folds."""
    device, target = request.param
    if target == "x86-64" and platform.machine() != "x86_64":
        target = "host"

    def both(outputs, shapes, *arrays):
        net, graph = compiled(Formulas(outputs, **shapes), device, target=target), Graph()
        folded = {name: y.array for name, y in outputs(*map(graph.constant, arrays)).items()}
        return net.run(dict(zip(shapes, arrays, strict=True))), folded

    return both


def of_any_size(rng, count):
    return (rng.choice([-1, 1], count) * 2 ** rng.uniform(-100, 127.9, count)).astype(np.float32)


@pytest.mark.slow
def test_remainders_and_floor_division_are_exact(results):
    def outputs(a, b):
        found = {name: arithmetic.divide(a, b, name) for name in ("remainder", "modulo", "floor_divide")}
        return found | {"python": arithmetic.floor_quotient(a, b), "nearest": arithmetic.nearest_remainder(a, b)}

    rng, special = np.random.default_rng(0), [0, -0.0, 0.5, 1, -1, 1.5, 3, -7, LARGEST, np.inf, -np.inf, np.nan]
    pairs = [
        np.meshgrid(special, special),
        np.meshgrid(np.arange(-100, 100, dtype="f") / 10, [0.1, -0.1, 0.2, 2 * np.pi]),
        (of_any_size(rng, 3001), of_any_size(rng, 3001)),
        (2 ** rng.uniform(0, 32, 3000), rng.uniform(-2, 2, 3000)),
        ([LARGEST], [2.0**-100 * 1.7]),
    ]
    a, b = (np.concatenate([np.ravel(x) for x in side]).astype(np.float32) for side in zip(*pairs, strict=True))
    with np.errstate(all="ignore"):
        is_defined = np.isfinite(a) & (b != 0)
        expected = {
            "remainder": np.fmod(a, b),
            "modulo": np.mod(a, b),
            "floor_divide": np.floor(a.astype("d") / b).astype("f"),
            "python": np.floor_divide(a, b),
            "nearest": np.float32(
                [math.remainder(*p) if ok else np.nan for *p, ok in zip(a, b, is_defined, strict=True)]
            ),
        }
    for found in results(outputs, {"a": ["n"], "b": ["n"]}, a, b):
        for name, array in expected.items():
            np.testing.assert_array_equal(found[name], array, err_msg=name)
        assert (np.signbit(found["remainder"]) == np.signbit(a))[is_defined & ~np.isnan(b)].all()


def test_angles_of_any_size(results):
    rng, names = np.random.default_rng(0), ("sin", "cos", "tan")
    nearly_right = [252.89821, 16367173 * 2.0**72, *np.pi / 2 * rng.integers(1, 2**24, 2000)]
    x = np.float32([0, LARGEST, -LARGEST, np.inf, np.nan, *nearly_right, *of_any_size(rng, 6000)])
    for found in results(lambda x: {name: x.graph.map(name, x) for name in names}, {"x": ["n"]}, x):
        for name in names:
            with np.errstate(invalid="ignore"):
                np.testing.assert_allclose(found[name], getattr(np, name)(x.astype("d")), rtol=6e-7, err_msg=name)


@pytest.mark.parametrize("length", ["n", pytest.param(50_003, marks=pytest.mark.slow)])
def test_long_sums_do_not_drift(length, results):
    def outputs(rows, columns):
        return {
            "along": reducing.mean(rows, [2]),
            "around": reducing.mean(rows, [0, 2]),
            "across": reducing.mean(columns, [0]),
            "narrow": reducing.total(shaping.window(columns, 1, 0, 5)),
            "norm": composites.norm(columns, 2, [0]),
            "pool": windows.sum_pool(columns, {0: Window(50_000, 50_000)}),
            "running": shaping.select(reducing.running_sum(columns, 0), 0, -1),
        }

    levels = np.float32([0.1, 0.3, -0.7, 1.1, 1e-3, 123.456, 1 / 3, 0.9, np.inf])
    columns, exact = np.tile(levels, (count := 50_003, 1)), levels.astype("d")
    rows = np.stack([columns.T] * 2)
    expected = {"along": [exact] * 2, "around": exact, "across": exact, "narrow": exact[:5].sum() * count}
    expected |= {"norm": abs(exact) * count**0.5, "pool": [exact * 50_000], "running": exact * count}
    for found in results(outputs, {"rows": [2, 9, length], "columns": [length, 9]}, rows, columns):
        for name, array in expected.items():
            np.testing.assert_allclose(found[name], array, rtol=1e-6, err_msg=name)


def test_a_level_signal_is_normalised_to_zero(device, compiled):
    net = compiled(Formulas(lambda x: {"y": reducing.group_normalized(x, 2, 1e-5)}, x=[1, 2, "n"]), device)
    assert np.abs(net.run({"x": np.tile(np.float32([[[0.3], [-123.456]]]), 32_001)})["y"]).max() < 1e-6


def test_attention_over_a_long_sequence(device, compiled):
    def outputs(scores, values):
        return {"y": products.matmul(reducing.softmax(scores, [1]), values)}

    net = compiled(Formulas(outputs, scores=[4, "n"], values=["n", 8]), device)
    scores = np.zeros((4, 100_001), "f")
    scores[:, 0] = 1
    np.testing.assert_allclose(net.run({"scores": scores, "values": np.full((100_001, 8), 0.3)})["y"], 0.3, rtol=5e-6)


@pytest.mark.slow
def test_a_denormal_epsilon_still_guards_silence(results):
    def outputs(x):
        found = {}
        for epsilon in 1e-38, 1e-45:
            length = arithmetic.clip(composites.norm(x, 2, [1], keep=True), epsilon)
            each = {
                "log": arithmetic.log(x + epsilon),
                "clipped": arithmetic.log(shaping.move_axis(arithmetic.clip(x, epsilon), 0, 1)),
                "chosen": arithmetic.log(arithmetic.where(x < epsilon, epsilon, x)),
                "halved": arithmetic.log(reducing.total(x * x + epsilon, [1]) * 0.5),
                "shares": (x + epsilon) / reducing.mean(x + epsilon, [1], keep=True),
                "rsqrt": arithmetic.rsqrt(x + epsilon),
                "power": arithmetic.power(x + epsilon, -0.3),
                "ratio": (x + epsilon) / (x * 2 + epsilon),
                "over": x * 1e-20 / epsilon,
                "unit": x / shaping.broadcast(length, x.shape),
                "normalized": reducing.normalized(x, [1], epsilon),
            }
            found |= {f"{name} {epsilon}": y for name, y in each.items()}
        return found

    found, folded = results(outputs, {"x": ["n", 4]}, np.float32([[0, 0, 0, 0], [0, 1e-10, 2, 1e10]]))
    assert folded["log 1e-45"][0, 0] == pytest.approx(-149 * math.log(2))
    for name, array in folded.items():
        assert np.isfinite(array).all()
        np.testing.assert_allclose(found[name], array, rtol=5e-6, err_msg=name)
