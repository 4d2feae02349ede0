"""The framework operators against the frameworks' own outputs."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import tvm_rnn
from tvm_rnn import compat

VECTORS = Path(__file__).parents[1] / "vectors"
OPERATORS = {
    "embed": (compat.Embed, ["ids"]),
    "caffe_rnn": (compat.CaffeRNN, ["x", "cont"]),
    "ncnn_rnn_legacy": (compat.NcnnLegacyRNN, ["x", "cont"]),
    "gru_unit": (compat.PaddleGRUUnit, ["input", "hidden_prev"]),
    "paddle_gru": (compat.PaddleGRU, ["input", "lod", "h0"]),
    "tflite_gru_cell": (compat.TFLiteGRUCell, ["input", "state"]),
    "tflite_gru_sequence": (compat.TFLiteGRUSequence, ["input", "state"]),
}
CASES = [f"{folder}/{path.stem}" for folder in OPERATORS for path in sorted((VECTORS / folder).glob("*.npz"))]


def case(name, folder=None):
    operator, input_names = OPERATORS[folder or name.split("/")[0]]
    arrays = dict(np.load(name if folder else VECTORS / f"{name}.npz"))
    inputs = {key: arrays.pop(key) for key in input_names if key in arrays}
    expected = {key.removeprefix("expected_"): arrays.pop(key) for key in list(arrays) if key.startswith("expected_")}
    return operator, arrays, inputs, expected


def check(outputs, expected, atol=1e-5):
    assert expected
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[name], value, atol=atol, rtol=1e-5, err_msg=name, strict=True)


FIRST_CASES = {name.split("/")[0]: name for name in reversed(CASES)}.values()


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.quick] * (n in FIRST_CASES)) for n in CASES])
def test_vector(name, device, compiled):
    operator, arguments, inputs, expected = case(name)
    if device == "emulator" and name.endswith(("size_one", "saturating")):
        device = "emulator:cortex-a53"
    check(compiled(operator(**arguments), device).run(inputs), expected, 5e-5 if "saturating" in name else 1e-5)


@pytest.mark.parametrize("core", ["cortex-a7", "cortex-a8"])
@pytest.mark.parametrize("name", CASES)
def test_vector_on_32_bit_arm_against_guard_pages(name, core, guarded):
    operator, arguments, inputs, expected = case(name)
    check(guarded(operator(**arguments), f"emulator:{core}", inputs), expected, 5e-5 if "saturating" in name else 1e-5)


@pytest.mark.parametrize("core", ["cortex-m4", "cortex-m7", "cortex-m55"])
@pytest.mark.parametrize("name", [name for name in CASES if name in FIRST_CASES or "saturating" in name])
def test_vector_on_microcontrollers(name, core, compiled):
    operator, arguments, inputs, expected = case(name)
    net = compiled(operator(**arguments), f"emulator:{core}")
    check(net.run(inputs), expected, 5e-5 if "saturating" in name else 1e-5)


def test_tensorflows_own_unit_test(models, compiled):
    operator, arguments, inputs, expected = case(
        models / "tensorflow/gru_sequence_unit_test.npz", "tflite_gru_sequence"
    )
    check(compiled(operator(**arguments)).run(inputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "gate_activation"), list(itertools.product(range(4), repeat=2)))
def test_gru_unit_with_every_pair_of_activations(activation, gate_activation, compiled):
    functions = [lambda x: x, lambda x: 1 / (1 + np.exp(-x)), np.tanh, lambda x: np.maximum(x, 0)]
    rng, origin_mode = np.random.default_rng(0), (activation + gate_activation) % 2 == 0
    x, h, weight = rng.uniform(-1, 1, (2, 9)), rng.uniform(-1, 1, (2, 3)), rng.uniform(-1, 1, (3, 9))
    u, r = np.split(functions[gate_activation](x[:, :6] + h @ weight.ravel()[:18].reshape(3, 6)), 2, axis=1)
    c = functions[activation](x[:, 6:] + (r * h) @ weight.ravel()[18:].reshape(3, 3))
    hidden = u * h + (1 - u) * c if origin_mode else (1 - u) * h + u * c
    model = compat.PaddleGRUUnit(
        weight, activation=activation, gate_activation=gate_activation, origin_mode=origin_mode
    )
    outputs = compiled(model, shapes={"input": (2, 9)}).run({"input": x, "hidden_prev": h})
    expected = {"hidden": hidden, "gate": np.hstack([u, r, c]), "reset_hidden_prev": r * h}
    check(outputs, {name: value.astype(np.float32) for name, value in expected.items()})


@pytest.mark.parametrize("is_reverse", [False, True])
def test_paddle_batch_order_is_longest_first_and_stable(is_reverse, compiled):
    rng = np.random.default_rng(1)
    lengths = rng.integers(0, 6, 70)
    lod = np.concatenate([[0], np.cumsum(lengths)])
    net = compiled(compat.PaddleGRU(rng.normal(size=(2, 6)), is_reverse=is_reverse))
    outputs = net.run({"input": rng.normal(size=(lod[-1], 6)), "lod": lod})
    ranked = np.argsort(-lengths, kind="stable")
    rows = [lod[s + 1] - 1 - k if is_reverse else lod[s] + k for k in range(6) for s in ranked if lengths[s] > k]
    np.testing.assert_array_equal(outputs["batch_hidden"], outputs["hidden"][rows])
    assert net.run({"input": np.zeros((0, 6)), "lod": [0, 0]})["batch_gate"].shape == (0, 6)


def test_paddle_gru_refuses_bad_inputs(device, compiled):
    net = compiled(compat.PaddleGRU(np.ones((2, 6))), device)
    good = {"input": np.zeros((5, 6)), "lod": [0, 2, 5]}
    for change, message in [
        ({"lod": [0, 3, 2, 5]}, "lod: expected offsets that go from 0 to 5 and never decrease, found 2"),
        ({"lod": [0, 2, 6]}, "lod.*found 6"),
        ({"lod": [0, 2, 4]}, "lod.*found 4"),
        ({"lod": [1, 2, 5]}, "lod.*found 1"),
        ({"lod": [0, -1, 5]}, "lod.*found -1"),
        ({"lod": [0]}, "lod"),
        ({"lod": []}, "offsets = 0"),
        ({"lod": [[0, 2, 5]]}, "lod"),
        ({"h0": np.zeros((3, 2))}, r"h0.*expected \[2, 2\], found \[3, 2\]"),
        ({"h0": np.zeros((2, 3))}, "h0"),
        ({"input": np.zeros((5, 7))}, "input"),
    ]:
        with pytest.raises(tvm_rnn.Error, match=message):
            net.run(good | change)


def test_paddle_gru_carries_a_state_whose_size_follows_from_lod(compiled):
    net, inputs = compiled(compat.PaddleGRU(np.ones((2, 6)))), {"input": np.ones((2, 6)), "lod": [0, 1, 2]}
    stream = net.stream(carry={"hidden": "h0"})
    first = stream.run(inputs)["hidden"]
    check(stream.run(inputs), net.run(inputs | {"h0": first}))


def test_an_id_too_large_for_int32_clamps_instead_of_wrapping(device, compiled):
    net = compiled(compat.Embed(np.arange(4)[:, None]), device)
    assert net.run({"ids": np.array([2**32 + 1, -(2**32) + 1, 2])})["output"].ravel().tolist() == [3, 0, 2]
    assert net.run({"ids": np.array([2**64 - 1], np.uint64)})["output"].item() == 3


def test_outputs_drops_the_work_that_only_others_need(tmp_path, compiled):
    operator, arguments, inputs, expected = case("paddle_gru/ragged_default")
    outputs = compiled(operator(**arguments), outputs=["hidden"]).run(inputs)
    assert list(outputs) == ["hidden"]
    check(outputs, {"hidden": expected["hidden"]})
    whole = tvm_rnn.build(operator(**arguments), tmp_path / "whole.so")
    assert b"fused_" in whole.read_bytes()
    assert b"fused_" not in (tmp_path / "model0.so").read_bytes()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gru_unit/default", {"activation": 4}, "activation: expected one of"),
        ("gru_unit/default", {"bias": np.zeros(15)}, r"bias: expected \[1, 15\], found \[15\]"),
        ("gru_unit/default", {"weight": np.zeros((5, 14))}, r"weight: expected \[5, 15\], found \[5, 14\]"),
        ("paddle_gru/long", {"gate_activation": "gelu"}, "gate_activation.*gelu"),
        ("paddle_gru/long", {"is_reverse": "yes"}, "is_reverse"),
        ("embed/bias", {"bias": np.zeros(4)}, "bias"),
        ("caffe_rnn/long", {"weight_hh": np.zeros((19, 16))}, "weight_hh"),
        ("tflite_gru_cell/basic", {"gate_bias": np.zeros(8)}, "gate_bias"),
        ("tflite_gru_cell/basic", {"gate_weight": None}, "gate_weight"),
        ("ncnn_rnn_legacy/long", {"weight_xh": np.zeros((19, 20)), "weight_hh": np.zeros((19, 20))}, "out of bounds"),
    ],
)
def test_bad_arguments_are_named(name, change, message):
    operator, arguments, _, _ = case(name)
    with pytest.raises(tvm_rnn.Error, match=message):
        operator(**arguments | change)
