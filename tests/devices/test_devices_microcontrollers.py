"""The emulated Cortex-M cores, and `bench` on them."""

import json
import subprocess

import numpy as np
import psutil
import pytest

import tvm_rnn
from benchmarks.arm import microcontrollers as benchmark
from tests.support import onnx_models
from tests.support.reference import Layer, assert_close
from tvm_rnn import devices, layers
from tvm_rnn.cli import main
from tvm_rnn.devices import firmware
from tvm_rnn.runtime import library
from tvm_rnn.runtime.net import open_library
from tvm_rnn.runtime.stream import usual_call
from tvm_rnn.target.microcontrollers import MICROCONTROLLERS

M4, M55 = "emulator:cortex-m4", "emulator:cortex-m55"
LAYER = Layer("LSTM", 9, 11)
pytestmark = pytest.mark.slow


def boards():
    return [child for child in psutil.Process().children() if child.name().startswith("qemu-system")]


@pytest.mark.parametrize("core", MICROCONTROLLERS)
def test_each_core_runs_an_archive_that_is_built_for_the_device(core, tmp_path):
    feeds, device, others = LAYER.random_inputs(5, 3, lengths=True), f"emulator:{core}", boards()
    path = tvm_rnn.build(LAYER.model, tmp_path / "net.a", device=device).rename(tmp_path / "renamed.a")
    assert library.read(path).manifest["target"]["core"] == core
    with tvm_rnn.load(path, device) as net:
        assert_close(net.run(feeds), LAYER(**feeds))
        assert len(boards()) == len(others) + 1
    assert boards() == others


@pytest.mark.parametrize(
    ("target", "name", "device", "reason"),
    [
        ("cortex-m7", "m.a", "local", "runs on emulator:cortex-m7"),
        ("cortex-m55", "m.a", M4, "mve.fp.*use emulator:cortex-m55"),
        ("cortex-a53", "m.so", M4, "expected cortex-m, found aarch64"),
        ("cortex-m4", "m.a", "emulator:cortex-m0", "cortex-m4.*no FPU"),
    ],
)
def test_a_device_that_does_not_suit_is_refused(target, name, device, reason, tmp_path):
    with pytest.raises(tvm_rnn.Error, match=reason):
        tvm_rnn.load(tvm_rnn.build(LAYER.model, tmp_path / name, target), device)


def test_there_is_no_cluster_to_choose():
    with pytest.raises(tvm_rnn.Error, match="one core"):
        devices.connect(M55, "big")


def test_a_missing_emulator_names_its_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tvm_rnn.Error, match="install Debian's qemu-system-arm"):
        devices.connect(M55)


def test_a_call_that_the_board_cannot_hold_leaves_it_usable(compiled):
    net = compiled(layers.Dense(np.ones((2, 64))), M4)
    with pytest.raises(tvm_rnn.Error, match=r"needs [\d,]+ bytes.*shorter input, or emulator:cortex-m55"):
        net.run({"x": np.ones((70_000, 1, 64), np.float32)})
    assert net.run({"x": np.ones((1, 1, 64))})["y"].tolist() == [[[64, 64]]]


def test_an_emulator_that_is_killed_is_not_blamed_on_its_network(tmp_path):
    others = boards()
    with tvm_rnn.load(tvm_rnn.build(layers.Dense(np.ones((2, 4))), tmp_path / "m.a", "cortex-m4"), M4) as net:
        (board,) = set(boards()) - set(others)
        board.kill()
        with pytest.raises(tvm_rnn.Error, match=r"cortex-m4: its process was ended by a signal: Killed$"):
            net.run({"x": np.ones((1, 1, 4))})


def test_a_write_beyond_a_buffer_and_a_fault_are_errors(tmp_path):
    path = tvm_rnn.build(layers.Dense(np.ones((8, 8))), tmp_path / "m.a", "cortex-m55")
    loaded = open_library(path, lambda: devices.connect(M55))
    call = usual_call(loaded, {"x": np.ones((1, 1, 8), np.float32)})
    with pytest.raises(tvm_rnn.Error, match="wrote outside"):
        loaded.module.function("run")(*call.arguments[:-1], np.zeros(7, np.float32))
    loaded.session.close()

    board = firmware.Firmware(M4, "cortex-m4", path, "m")  # which has no Helium
    with pytest.raises(tvm_rnn.Error, match="faulted"):
        board.call("run", call.arguments)


@pytest.mark.parametrize("core", ["cortex-m7", "cortex-m55"])
def test_the_count_is_that_of_qemus_own_trace(core, tmp_path, monkeypatch):
    trace, popen = tmp_path / "trace", subprocess.Popen
    is_old = "one-insn-per-tb" not in subprocess.getoutput("qemu-system-arm -help")
    flags = ["-singlestep"] if is_old else ["-accel", "tcg,one-insn-per-tb=on"]

    def tracing(command, **options):
        is_board = "qemu-system" in str(command[0])
        return popen([*command, *[*flags, "-d", "exec,nochain", "-D", trace] * is_board], **options)

    path = tvm_rnn.build(LAYER.model, tmp_path / "m.a", core)
    monkeypatch.setattr(subprocess, "Popen", tracing)
    loaded = open_library(path, lambda: devices.connect(f"emulator:{core}"))
    count = usual_call(loaded, {"x": np.ones((3, 1, 9), np.float32)}).instructions()
    loaded.session.close()
    functions = [line.split()[-1] for line in trace.read_text().splitlines() if line.startswith("Trace")]
    end = max(number for number, name in enumerate(functions) if name.endswith("ffi_run")) + 1
    assert count == functions[:end][::-1].index("serve") > 1000


def test_bench_counts_instructions_and_claims_no_time(tmp_path, capsys):
    onnx_models.gru_and_dense(model := str(tmp_path / "m.onnx"))
    arguments = ["bench", model, "--device", M55, "--shapes", "x=4,1,10", "--layers"]
    assert main(arguments) == 0
    text = capsys.readouterr().out
    assert "instructions are not cycles" in text and " us" not in text
    assert main([*arguments, "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert f"{data['instructions']:,} instructions" in text
    assert sum(layer["instructions"] for layer in data["layers"]) == pytest.approx(data["instructions"])
    assert len(data["layers"]) >= 3
    assert main([*arguments, "--budget", "1"]) != 0
    assert "only counts instructions" in capsys.readouterr().err


@pytest.mark.parametrize(("core", "most"), [("cortex-m55", (0.7, 0.3)), ("cortex-m7", (2.4, 1.8))])
def test_a_gru_stays_within_its_instructions(core, most, tmp_path):
    """The count is exact, so no other work on this machine can change it."""
    for precision, limit in zip(("fp32", "int8"), most, strict=True):
        assert limit / 3 < benchmark.gru_per_multiply_add(core, precision, tmp_path) <= limit
