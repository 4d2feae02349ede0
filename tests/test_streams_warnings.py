"""A library built without `stream` warns when its chunks would differ from the whole sequence."""

import warnings

import numpy as np
import onnx_models
import pytest
from reference import Layer
from test_streams import EXACT, WHOLE, from_function

import tvm_rnn
from tvm_rnn import layers


@pytest.mark.parametrize("shapes", [None, {"x": (1, 1, 4)}])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (EXACT["causal"][0], r"conv1d.*needs frames of earlier chunks"),
        (WHOLE["mean"], "mean.*needs the whole sequence"),
        (EXACT["every other"][0], "multiple of 2"),
        (lambda s, x: s.conv(x, 2), "nothing to carry, although conv1d"),
        (EXACT["bands"][0], "carried wrongly"),
    ],
)
def test_a_plain_stream_warns(function, message, shapes, compiled):
    with pytest.warns(UserWarning, match=f"{message}.*stream={{'x': 1}}"):
        compiled(from_function(function)[0], shapes=shapes).stream()


def test_a_plain_stream_that_is_exact_is_silent(compiled):
    models = (
        from_function(lambda s, x: s.g(x.relu())[0][:, -1])[0],
        tvm_rnn.Sequential(layers.Embedding(np.eye(3)), Layer("LSTM", 3, 4).model, layers.Dense(np.eye(4))),
    )
    with warnings.catch_warnings(action="error"):
        assert [set(compiled(model).stream().delay.values()) for model in models] == [{0}, {0}]


def test_a_plain_stream_warns_of_a_layer_over_bands_that_come_before_time(tmp_path, compiled):
    text = """(float[4, 5, T] x) => (float[5, 1, T, 3] y) {
        bands = Transpose<perm = [1, 2, 0]>(x)
        y = GRU<hidden_size = 3>(bands, W, R)
    }"""
    with pytest.warns(UserWarning, match="carried wrongly.*stream={'x': 2}"):
        compiled(onnx_models.read(tmp_path, text, W=(1, 9, 4), R=(1, 9, 3))).stream()
