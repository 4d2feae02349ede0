"""Streams and other weights, on emulated Cortex-M cores."""

import numpy as np
import pytest
import torch
from torch import nn

import tvm_rnn
from tests.streams.test_flush import check
from tests.support.reference import assert_close
from tests.swapping import models

M7, M55 = "emulator:cortex-m7", "emulator:cortex-m55"


class Denoiser(nn.Module):
    """It looks ahead, so a flush owes samples."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.frames, self.gru = nn.Conv1d(1, 9, 12, 4, 4), nn.GRU(9, 21, batch_first=True)
        self.samples = nn.ConvTranspose1d(21, 1, 8, 4, 2)

    def forward(self, x):
        return self.samples(self.gru(self.frames(x).mT)[0].mT)


X = np.random.default_rng(0).uniform(-1, 1, (1, 1, 96)).astype(np.float32)


def denoiser(seed):
    module = Denoiser(seed)
    return tvm_rnn.from_torch(module, torch.from_numpy(X)), module(torch.from_numpy(X)).detach().numpy()


@pytest.mark.parametrize(("device", "any_chunk"), [(M7, False), (M55, True)])
def test_a_stream_with_other_weights_flushes_and_resumes(device, any_chunk, compiled):
    (first, own), (second, other) = denoiser(0), denoiser(1)
    options, lengths = {"stream": {"x": 2}, "any_chunk": any_chunk}, [1, 30, 2, 63] if any_chunk else [4, 28, 64]
    net = compiled(first, device, swappable=True, **options)
    with net.with_parameters(second.parameters()) as swapped:
        check(swapped.stream(), X, 2, lengths, other, 2)
    check(net.stream(), X, 2, lengths, own, 2)

    begun, resumed = net.stream(), net.stream()
    begun.run({"x": X[..., : sum(lengths[:2])]})
    resumed.state, rest = begun.state, {"x": X[..., sum(lengths[:2]) :]}
    np.testing.assert_equal(resumed.run(rest), begun.run(rest))
    np.testing.assert_equal(resumed.flush(), begun.flush())


@pytest.mark.parametrize("device", [M55])
def test_a_state_moves_between_this_machine_and_a_microcontroller(device, compiled):
    model, x = models.embedding(models.random_weights(0), None), models.inputs_for(models.embedding)
    here, there = compiled(model).stream(), compiled(model, device).stream()
    for giver, taker in (here, there), (there, here):
        giver.run(x)
        taker.state = giver.state
        assert_close(taker.run(x), giver.run(x), atol=1e-5)


@pytest.mark.parametrize(("device", "precision"), [(M55, "int8")])
def test_narrow_weights_are_packed_on_the_core_as_a_build_packs_them(device, precision, compiled):
    first, second = (models.stacked_layers(draw, None) for draw in (models.zeros, models.random_weights(1)))
    blank, built = (compiled(model, device, precision=precision, swappable=True) for model in (first, second))
    inputs = models.inputs_for(models.stacked_layers)
    with blank.with_parameters(second.parameters()) as swapped:
        np.testing.assert_equal(swapped.run(inputs), built.run(inputs))
    assert_close(built.run(inputs), compiled(second).run(inputs), atol=0.03)
