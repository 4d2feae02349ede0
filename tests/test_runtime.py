"""Loading, inputs and streams."""

import copy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from reference import Layer, assert_close

import tvm_rnn
from tvm_rnn import layers

LSTM = Layer("LSTM", 6, 5)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    targets = {"local": "host", "emulator": "cortex-a55"}
    return {device: tvm_rnn.build(LSTM.model, folder / f"{device}.so", target) for device, target in targets.items()}


@pytest.fixture
def net(libraries, device):
    with tvm_rnn.load(libraries[device], device) as loaded:
        yield loaded


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize("steps", [3, 900])  # small arrays are copied, and large ones used in place
def test_any_memory_layout_is_accepted_and_left_alone(net, steps):
    x = LSTM.random_inputs(steps, 2)["x"]
    expected = net.run({"x": x})
    for change in (
        unaligned,
        read_only,
        np.asfortranarray,
        np.float64,
        np.ndarray.tolist,
        lambda a: np.repeat(a, 2, 2)[..., ::2],
    ):
        changed = change(x.copy())
        assert_close(net.run({"x": changed}), expected, atol=0)
        np.testing.assert_array_equal(changed, x)


@pytest.mark.parametrize("steps", [3, 900])
def test_results_survive_the_next_call(net, steps):
    inputs = LSTM.random_inputs(steps, 2)
    first = net.run(inputs)
    net.run(LSTM.random_inputs(steps, 2, seed=5))
    assert_close(first, LSTM(**inputs))


def test_bad_inputs_are_named(net):
    good = LSTM.random_inputs(3, 2)
    for inputs, message in [
        ({}, r"input 'x': expected an array of shape \[steps, batch, 6\], found none"),
        (good["x"], "inputs: expected a dict"),
        (good | {"X": 1}, "expected one of x, h0, c0, lengths, found 'X'"),
        (good | {"x": np.zeros((3, 2, 7))}, r"expected \[steps, batch, 6\], found \[3, 2, 7\]"),
        (good | {"x": np.zeros((3, 6))}, r"found \[3, 6\]"),
        (good | {"h0": np.zeros((1, 3, 5))}, r"'h0': expected \[1, 2, 5\], found \[1, 3, 5\]"),
        (good | {"x": good["x"].astype(int)}, "expected float32, found int64"),
        (good | {"x": "text"}, "expected float32"),
        (good | {"lengths": [1.0, 2.0]}, "expected int64, found float64"),
        (good | {"lengths": [1, 4]}, "lengths: expected lengths from 0 to 3, found 4"),
        (good | {"lengths": [-1, 2]}, "found -1"),
    ]:
        net.run(good)
        with pytest.raises(tvm_rnn.Error, match=message):
            net.run(inputs)


def test_ids_outside_the_table_are_refused(device, compiled):
    net = compiled(layers.Embedding(np.eye(3)), device)
    assert net.run({"x": np.array([[2]], np.uint8)})["y"].tolist() == [[[0, 0, 1]]]
    for bad in 3, -1, 2**32 + 1:
        with pytest.raises(tvm_rnn.Error, match=f"x: expected ids of at least 0 and below 3, found {bad}"):
            net.run({"x": [[0, bad]]})


def test_a_library_that_the_device_cannot_run_is_refused(libraries):
    with pytest.raises(tvm_rnn.Error, match=r"architecture.*expected x86_64, found aarch64"):
        tvm_rnn.load(libraries["emulator"])
    with pytest.raises(tvm_rnn.Error, match="expected aarch64, found x86_64"):
        tvm_rnn.load(libraries["local"], "emulator")
    with pytest.raises(tvm_rnn.Error, match="needs dotprod"):
        tvm_rnn.load(libraries["emulator"], "emulator:cortex-a53")
    with pytest.raises(tvm_rnn.Error, match="gpu"):
        tvm_rnn.load(libraries["local"], "gpu")


def test_a_closed_net_and_its_streams_refuse_calls(net):
    inputs, stream = LSTM.random_inputs(1, 1, state=False), net.stream()
    net.run(inputs), stream.run(inputs)
    net.close()
    for closed in net, stream:
        with pytest.raises(tvm_rnn.Error, match="closed"):
            closed.run(inputs)


def test_threads_may_share_a_net(libraries):
    net, cases = tvm_rnn.load(libraries["local"]), [LSTM.random_inputs(40, 2, seed=seed) for seed in range(4)]
    expected = [net.run(inputs) for inputs in cases]
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(net.run, cases * 50), expected * 50, strict=True):
            assert_close(found, wanted, atol=0)


@pytest.mark.parametrize("carry", [None, {"h_n": "h0", "c_n": "c0"}])
def test_chunks_give_the_result_of_the_whole(net, carry):
    rng, cases = np.random.default_rng(0), [LSTM.random_inputs(30, 3, state=False, seed=seed)["x"] for seed in range(2)]
    streams, pieces = [net.stream(carry) for _ in cases], [[] for _ in cases]
    cuts = np.sort([7, 7, 8, 9, 10, *rng.integers(0, 30, 6)])  # with empty chunks and repeated sizes
    for chunks in zip(*(np.split(x, cuts) for x in cases), strict=True):
        for stream, chunk, done in zip(streams, chunks, pieces, strict=True):
            done.append(stream.run({"x": chunk})["y"])
            net.run({"x": chunk})
    for x, done in zip(cases, pieces, strict=True):
        np.testing.assert_allclose(np.concatenate(done), LSTM(x)["y"], atol=1e-5)


@pytest.mark.parametrize("carry", [None, {"h_n": "h0", "c_n": "c0"}])
def test_state_is_seeded_saved_restored_and_reset(net, carry):
    stream, other, inputs = net.stream(carry), net.stream(carry), LSTM.random_inputs(4, 2)
    frame = {"x": inputs["x"]}
    assert_close(stream.run(inputs), LSTM(**inputs))
    saved = stream.state
    expected = stream.run(frame)
    for restored in stream, other:
        restored.state = saved
        assert_close(restored.run(frame), expected, atol=0)
    stream.reset()
    assert_close(stream.run({"x": frame["x"][:, :1]}), LSTM(frame["x"][:, :1]))


@pytest.mark.parametrize("carry", [None, {"h_n": "h0", "c_n": "c0"}])
def test_a_refused_call_leaves_the_state(net, carry):
    stream, inputs = net.stream(carry), LSTM.random_inputs(4, 2)
    stream.run(inputs)
    before, x = stream.state, inputs["x"]
    for bad, message in ({"x": x, "lengths": [1, 9]}, "lengths"), ({"x": x[:, :1]}, "expected"), (inputs, "first call"):
        with pytest.raises(tvm_rnn.Error, match=message):
            stream.run(bad)
    for bad in {"h": 1}, dict.fromkeys(before, np.zeros((1, 2, 9))), None:
        with pytest.raises(tvm_rnn.Error, match="state"):
            stream.state = bad
    stream.run({"x": x[:0]})
    assert_close(stream.state, before, atol=0)


def test_a_stream_cannot_be_copied_by_accident(net):
    with pytest.raises(tvm_rnn.Error, match="assign its state"):
        copy.copy(net.stream())


def test_bad_carry_is_named(net):
    for carry in {"h": "h0"}, {"h_n": "h"}, {"y": "x"}, {"h_n": "h0", "c_n": "h0"}, ["h_n"]:
        with pytest.raises(tvm_rnn.Error, match="carr"):
            net.stream(carry)


def test_a_backwards_layer_streams_only_with_carry(compiled):
    layer = Layer("GRU", 2, 3, bidirectional=True)
    net, x = compiled(layer.model), layer.random_inputs(4, 1)["x"]
    with pytest.raises(tvm_rnn.Error, match=r"gru0 .* backwards in time"):
        net.stream()
    stream = net.stream(carry={"h_n": "h0"})
    stream.run({"x": x})
    assert_close(stream.run({"x": x}), layer(x, layer(x)["h_n"]))


def test_the_bare_package_folder_runs_with_numpy_and_tvm_ffi_alone(libraries, tmp_path):
    shutil.copytree(Path(tvm_rnn.__file__).parent, tmp_path / "tvm_rnn")
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["tvm", "torch", "onnx", "ziglang", "tqdm"]))
import numpy, tvm_rnn
assert tvm_rnn.__file__.startswith({str(tmp_path)!r})
print(tvm_rnn.load({str(libraries["local"])!r}).stream().run({{"x": numpy.ones((2, 1, 6))}})["y"].sum())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(done.stdout) == pytest.approx(LSTM(np.ones((2, 1, 6)))["y"].sum(), abs=1e-5)
