import numpy as np
import pytest
import torch
from torch import nn

import tvm_rnn
from tvm_rnn.model.graph import Graph


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def module(forward, **parts):
    result = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(result, name, part)
    return result


def assert_agrees(net, source, inputs, arguments=None):
    """Compares with the user's own module, and returns the outputs."""
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(source.eval()(*(arguments or inputs.values())))
    found = net.run({name: tensor.numpy() for name, tensor in inputs.items()})
    for (name, array), tensor in zip(found.items(), expected, strict=True):
        np.testing.assert_allclose(array, tensor.numpy(), atol=1e-5, rtol=1e-5, err_msg=name, strict=True)
    return found


def test_stacked_bidirectional_projected_lstm_with_state(compiled, device):
    lstm = nn.LSTM(5, 6, num_layers=2, bidirectional=True, proj_size=3, batch_first=True, dropout=0.5)
    model = tvm_rnn.from_torch(lstm, (torch.randn(1, 4, 5), (torch.randn(4, 1, 3), torch.randn(4, 1, 6))))
    assert lstm.training
    net = compiled(model, device)
    for batch, steps in (1, 1), (3, 7):
        x, h, c = torch.randn(batch, steps, 5), torch.randn(4, batch, 3), torch.randn(4, batch, 6)
        found = assert_agrees(net, lstm, {"input": x, "hx_0": h, "hx_1": c}, (x, (h, c)))
    assert list(found) == ["output_0", "output_1", "output_2"]


@pytest.mark.slow
def test_language_model_streams_and_refuses_bad_ids(compiled, device):
    def forward(self, ids):
        y, _ = self.gru(self.embed(ids), torch.zeros(2, ids.size(0), 6))
        y = self.norm(self.rnn(y)[0])
        return {"words": self.head(y).log_softmax(-1), "last": self.head(y[:, -1]).softmax(1)}

    source = module(
        forward,
        embed=nn.Embedding(9, 4),
        gru=nn.GRU(4, 6, 2, batch_first=True),
        rnn=nn.RNN(6, 5, nonlinearity="relu", bias=False, batch_first=True),
        norm=nn.LayerNorm(5, bias=False),
        head=nn.Linear(5, 9),
    )
    net = compiled(tvm_rnn.from_torch(source, torch.zeros(1, 3, dtype=torch.long)), device)
    ids, stream = torch.randint(9, (2, 6)), net.stream()
    whole = assert_agrees(net, source, {"ids": ids})
    steps = [stream.run({"ids": step.numpy()})["words"] for step in ids.split(1, 1)]
    np.testing.assert_allclose(np.concatenate(steps, 1), whole["words"], atol=1e-5)
    for bad in (-1, 9, 2**32):
        with pytest.raises(tvm_rnn.Error, match="ids"):
            net.run({"ids": [[0, bad]]})
    with pytest.raises(tvm_rnn.Error):
        net.run({"ids": np.zeros((1, 0), int)})


@pytest.mark.slow
@pytest.mark.parametrize("device", ["local", "emulator", "emulator:cortex-m4"])
def test_convolutions_around_a_free_length(compiled, device):
    def forward(self, x):
        y = self.front(x).flatten(1, 2)
        y = self.back(nn.functional.pad(y, (2, 0))).permute(2, 0, 1)
        y, h = self.gru(y, self.h0.expand(-1, x.size(0), -1).contiguous())
        a, b = y.chunk(2, -1)
        return torch.cat([a * b.sigmoid(), 1 - b], 2).sum(0) / y.size(0), y[1:], y.flip(0)[-2:], h[-1].argmax(1)

    front = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d((2, 1)))
    back = nn.Sequential(nn.Conv1d(4, 5, 3), nn.BatchNorm1d(5), nn.GELU(), nn.Dropout(), nn.PReLU(), nn.SiLU())
    source = module(forward, front=front, back=back, gru=nn.GRU(5, 6), h0=nn.Parameter(torch.randn(1, 1, 6)))
    source(torch.randn(3, 1, 4, 5) + 1)  # moves the running statistics
    net = compiled(tvm_rnn.from_torch(source, (torch.randn(1, 1, 4, 6),)), device)
    for batch, steps in (1, 1), (2, 9):
        assert_agrees(net, source, {"x": torch.randn(batch, 1, 4, steps)})


@pytest.mark.slow
@pytest.mark.parametrize("device", ["local", "emulator:cortex-m4"])
def test_ordinary_operators_with_free_sizes(compiled, device):
    f = nn.functional

    def forward(self, x):
        channels, positions = x.transpose(1, 2), self.positions(torch.arange(x.size(1)))
        activations = f.selu(x), f.celu(x, 0.5), f.mish(x), f.glu(x), x.masked_fill(x > 0, 2), x.add(x, alpha=2)
        reductions = x.std(1), *x.max(1), x.min(), f.normalize(x, dim=-1), f.adaptive_avg_pool1d(channels, 1)
        layers = f.max_pool1d(channels, 2), f.avg_pool1d(x, 3, 1, 1), self.norm(channels), self.up(channels)
        moves = x[:, ::2], x[..., [0, -1]], torch.stack([x, x + positions], -1), (x @ channels).softmax(-1) @ x
        return activations, reductions, layers, moves

    source = module(forward, positions=nn.Embedding(9, 6), norm=nn.GroupNorm(2, 6), up=nn.ConvTranspose1d(6, 2, 4, 2))
    net = compiled(tvm_rnn.from_torch(source, torch.randn(1, 5, 6)), device)
    assert_agrees(net, source, {"x": torch.randn(2, 7, 6)})


def test_cells_and_unbatched_input(compiled, device):
    def forward(self, frame, h):
        y = self.rnn(self.gru(self.lstm(frame)[0], h))
        return self.whole(y)[0]

    parts = {"lstm": nn.LSTMCell(3, 4), "gru": nn.GRUCell(4, 5, bias=False), "rnn": nn.RNNCell(5, 2)}
    source = module(forward, whole=nn.LSTM(2, 3), **parts)
    net = compiled(tvm_rnn.from_torch(source, (torch.randn(2, 3), torch.randn(2, 5))), device)
    assert list(assert_agrees(net, source, {"frame": torch.randn(4, 3), "h": torch.randn(4, 5)})) == ["output"]


def test_a_python_loop_of_unlike_steps_fixes_the_length(compiled):
    def forward(self, x):
        h = None
        for t in range(x.size(0)):
            h = self.cell(x[t] * (t % 2), h)
        return h

    source = module(forward, cell=nn.GRUCell(3, 4))
    model = tvm_rnn.from_torch(source, torch.randn(2, 1, 3))
    assert "loop of 2 steps" in model.notes[0]
    assert model.input_shapes() == {"x": [2, "x_1", 3]}
    assert_agrees(compiled(model), source, {"x": torch.randn(2, 5, 3)})


def test_only_a_loop_over_time_is_noted():
    def light_gru(self, x):
        h = torch.zeros(x.size(1), 3)
        for t, frame in enumerate(self.w(x)):
            z, candidate = (frame * 0.5**t + self.u(h)).chunk(2, -1)
            h = z.sigmoid() * h + (1 - z.sigmoid()) * candidate.relu()
        return h

    def stack(self, x):
        y = self.shared(self.shared(self.shared(x[0]) + self.shared(x[1])))
        for cell, h in zip(self.cells, x.tanh(), strict=True):
            y = cell(y, h)
        return y

    cells, x = nn.ModuleList(nn.GRUCell(3, 3) for _ in range(3)), torch.randn(3, 2, 3)
    assert not tvm_rnn.from_torch(module(stack, cells=cells, shared=nn.Linear(3, 3)), x).notes
    assert "loop of 3 steps" in tvm_rnn.from_torch(module(light_gru, w=nn.Linear(3, 6), u=nn.Linear(3, 6)), x).notes[0]


@pytest.mark.slow
def test_fourier_transforms(compiled):
    def forward(self, x):
        z = torch.stft(x, 16, 4, 11, self.window, return_complex=True)
        plain = torch.stft(x, 12, center=False, normalized=True, onesided=False, return_complex=True)
        frames = torch.fft.rfft(x.unfold(1, 8, 4), norm="ortho")
        masked = torch.complex(frames.real, -frames.imag) * frames.abs().sigmoid() * frames
        parts = z.abs(), z.transpose(1, 2)[..., 1:].imag, torch.view_as_real(plain)
        return *parts, torch.fft.irfft(masked), torch.fft.irfft(z, 17, 1, "forward") / 17

    source = module(forward, window=torch.hann_window(11))
    assert_agrees(compiled(tvm_rnn.from_torch(source, torch.randn(1, 40))), source, {"x": torch.randn(2, 53)})
    with pytest.raises(tvm_rnn.Error, match="view_as_real"):
        tvm_rnn.from_torch(module(lambda self, x: torch.fft.rfft(x)), torch.randn(8))


def test_a_branch_on_a_size_is_checked_on_every_call(compiled):
    source = module(lambda self, x: (x.tanh() if x.size(1) > 3 else x).squeeze(0))
    model = tvm_rnn.from_torch(source, torch.randn(1, 5))
    net = compiled(model)
    assert_agrees(net, source, {"x": torch.randn(1, 4)})
    for shape in (1, 3), (2, 5):
        with pytest.raises(tvm_rnn.Error):
            net.run({"x": np.zeros(shape, np.float32)})
    with pytest.raises(tvm_rnn.Error, match="the test of sizes"):
        compiled(model, shapes={"x": (1, 2)})


def test_weights_are_captured_and_time_stays_a_loop(compiled):
    gru, x = nn.GRU(3, 4), torch.randn(500, 1, 3)
    model, expected = tvm_rnn.from_torch(gru, x), gru(x)[0].detach().numpy()
    nn.init.zeros_(gru.weight_hh_l0)
    model.trace(graph := Graph({"input": (500, 1, 3)}))
    assert len(graph.main.nodes) < 5
    net = compiled(model, shapes={"input": (500, 1, 3)})
    for run in net.run, model.reference()[1]:
        np.testing.assert_allclose(run({"input": x.numpy()})["output_0"], expected, atol=1e-5)


def test_every_unsupported_operator_is_listed_once_as_it_was_written():
    def forward(self, x):
        return x.sort()[0], (-x).sort()[0], x + torch.rand(3), x.unique() * 2, x * x.sum().item(), self.pool(x[None])

    with pytest.raises(tvm_rnn.Error) as caught:
        tvm_rnn.from_torch(module(forward, pool=nn.AdaptiveMaxPool1d(1, return_indices=True)), torch.randn(3))
    line = f"test_torch.py:{forward.__code__.co_firstlineno + 1}"
    names = ", ".join(f"{name} ({line})" for name in ("sort", "rand", "unique", "item"))
    assert str(caught.value).endswith(f"operators: {names}, max pooling that returns indices (in 'pool', {line})")


@pytest.mark.parametrize(
    ("source", "example", "message"),
    [
        (len, torch.zeros(1), "expected a torch.nn.Module"),
        (nn.Linear(2, 2), np.zeros(2), "example_inputs: expected a tensor or a tuple"),
        (nn.Linear(2, 2), torch.zeros(3), "cannot call Linear with example_inputs"),
        (nn.Linear(2, 2).double(), torch.zeros(2).double(), "found torch.float64"),
        (module(lambda self, x: nn.utils.rnn.pack_padded_sequence(x, [1])), torch.zeros(1, 1), "PackedSequence's data"),
    ],
)
def test_bad_arguments(source, example, message):
    with pytest.raises(tvm_rnn.Error, match=message):
        tvm_rnn.from_torch(source, example)
