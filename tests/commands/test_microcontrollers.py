"""The commands, with archives on emulated Cortex-M cores."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import tvm_rnn
from benchmarks import denoising, speech
from tests.commands import test_cli
from tests.support import onnx_models
from tvm_rnn.cli import main

M4, M7, M55 = (f"emulator:cortex-{core}" for core in ("m4", "m7", "m55"))
command, in_a_folder_with_a_model = test_cli.command, test_cli.in_a_folder_with_a_model


def test_an_archive_is_built_for_the_device_and_runs_and_verifies_there(command):
    assert command(f"build m.onnx -o m.a --device {M55} --json")["target"]["core"] == "cortex-m55"
    command(f"run m.a --input in.npz -o out.npz --device {M55}")
    expected = tvm_rnn.read("m.onnx").reference()[1]({"x": np.load("in.npz")["x"].astype("f")})
    np.testing.assert_allclose(np.load("out.npz")["y"], expected["y"], atol=1e-5)
    assert "passed" in command(f"verify m.onnx m.a --device {M55}").out
    onnx_models.gru_and_dense("other.onnx", seed=1)
    assert "exceeds" in command(f"verify other.onnx m.a --device {M55}", 1).err
    for line in "run m.a --input in.npz -o out.npz", "verify m.onnx m.a", f"verify m.onnx m.a --device {M4}":
        assert M55 in command(line, 1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"build m.onnx -o m.so --device {M7}", "an archive, such as model.a"),
        (f"tune m.onnx -o m.so --device {M7}", "an archive, such as model.a"),
        ("tune m.onnx --target cortex-m7 --device emulator", f"expected {M7}, found emulator"),
        (f"tune m.onnx --target cortex-m55 --device {M7}", "expected cortex-m7, found cortex-m55"),
        (f"tune m.onnx --target cortex-a55 --device {M7}", "expected cortex-m7, found cortex-a55"),
    ],
)
def test_what_cannot_work_is_refused_before_any_tuning(line, message, command):
    assert message in command(line, 1).err
    assert not Path("tuning_logs").exists()


@pytest.mark.parametrize(("device", "options"), [(M55, "--stream x=0 --any-chunk"), (M7, "--swappable")])
def test_narrow_weights_are_judged_by_fresh_archives(device, options, command):
    onnx_models.gru_and_dense("m.onnx", hidden=48)
    command(f"build m.onnx -o m.a --device {device} --precision int8 {options}")
    assert "a fresh build" in command(f"verify m.onnx m.a --input in.npz --device {device}").out
    assert "exceeds 1e-06" in command(f"verify m.onnx m.a --input in.npz --tolerance 1e-6 --device {device}", 1).err
    onnx_models.gru_and_dense("m.onnx", seed=1, hidden=48)
    assert "does not compute this model" in command(f"verify m.onnx m.a --device {device}", 1).err


@pytest.mark.slow
def test_a_sound_file_plays_through_an_archive(command):
    text = "(float[1, 1, T] x) => (float[1, 1, T] y) { h = Conv<pads = [4, 0]>(x, w)  y = Tanh(h) }"
    onnx_models.write("echo.onnx", text, w=(1, 1, 5))
    x = np.random.default_rng(0).uniform(-1, 1, 5000).astype(np.float32)
    soundfile.write("in.wav", x, 16_000, "FLOAT")
    command("build echo.onnx -o m.a --target cortex-m4 --stream x=2 --shapes x=1,1,48")
    command(f"run m.a --input in.wav -o out.wav --device {M4}")
    expected = tvm_rnn.read("echo.onnx").reference()[1]({"x": x[None, None]})["y"][0, 0]
    np.testing.assert_allclose(soundfile.read("out.wav")[0], expected, atol=1e-5)
    assert "passed" in command(f"verify echo.onnx m.a --input in.wav --device {M4}").out


@pytest.mark.slow
def test_the_demo(command):
    assert command(f"demo hello --device {M55}").out == "HH EH1 L OW0\n"


@pytest.mark.slow
def test_tune_verifies_the_size_that_it_built(models, command):
    assert "passed" in command(f"tune {models}/nam/A2.nam --size 0 --device {M55} --trials 0 -o m.a").out


@pytest.mark.parametrize("device", [M55, M7])
class TestPublicModels:
    def verified(self, model, device, capsys, *options, **arrays):
        """The largest error in each output."""
        np.savez("in.npz", **arrays)
        capsys.readouterr()
        assert main(["verify", str(model), "m.a", "--input", "in.npz", "--device", device, "--json", *options]) == 0
        return [output["max_error"] for output in json.loads(capsys.readouterr().out)["outputs"].values()]

    @pytest.mark.parametrize("name", ["gtcrn", "dtln"])
    def test_denoisers_from_samples_to_samples(self, name, device, models, command, capsys, monkeypatch):
        module = runpy.run_path(str(Path(__file__).parents[2] / f"examples/denoisers/{name}.py"))[name.upper()]
        model, noisy = tvm_rnn.from_torch(module(models / name), (torch.zeros(16_000),)), speech.samples(models)
        tvm_rnn.build(model, "m.a", device=device, stream={"noisy": 0}, any_chunk=True)
        soundfile.write("noisy.wav", noisy := noisy[16_000:24_077], 16_000, "FLOAT")
        command(f"run m.a --input noisy.wav -o clean.wav --device {device}")
        expected = getattr(denoising, name)(models / name, noisy)
        np.testing.assert_allclose(soundfile.read("clean.wav")[0], expected, 0, 1e-4)
        monkeypatch.setattr(tvm_rnn, "read", lambda *_: model)  # as it has no file
        assert max(self.verified(name, device, capsys, noisy=noisy)) < 1e-4

    def test_silero(self, device, models, capsys):
        path, shapes = models / "silero_vad/silero_vad.onnx", {"input": (1, 576), "state": (2, 1, 128)}
        options = {"shapes": shapes, "values": {"sr": 16_000}, "carry": {"stateN": "state"}}
        tvm_rnn.build(tvm_rnn.read(path), "m.a", device=device, **options)
        assert max(self.verified(path, device, capsys, input=speech.frames(models, 576, 512)[:60, None])) < 1e-3

    def test_the_int8_lstm(self, device, models, capsys):
        model = tvm_rnn.read(path := models / "tflite_micro/trained_lstm_int8.tflite")
        images = [np.asarray(Image.open(path.with_name(f"sample{digit}.png")), int)[None] - 128 for digit in range(10)]
        (name,) = model.input_shapes()
        with tvm_rnn.load(tvm_rnn.build(model, "m.a", device=device), device) as net:
            assert [next(iter(net.run({name: x}).values())).argmax() for x in images] == list(range(10))
        self.verified(path, device, capsys, **{name: images[3].astype(np.int8)})

    def test_a2_lite(self, device, models, capsys):
        path, recorded = models / "nam/A2.nam", np.load(models / "nam/expected.npz")
        x = recorded["input"].reshape(-1, 1)
        with tvm_rnn.load(tvm_rnn.build(tvm_rnn.read(path, 0), "m.a", device=device), device) as net:
            np.testing.assert_allclose(net.run({"x": x})["y"].ravel(), recorded["A2_smallest"].ravel(), 0, 1e-5)
        assert max(self.verified(path, device, capsys, "--size", "0", x=x)) < 1e-5
