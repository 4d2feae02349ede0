"""Tuning on an emulated Cortex-M, where the costs are instructions and memory."""

import re

import numpy as np
import pytest

import tvm_rnn
from tests.support import onnx_models
from tests.tuning.test_tolerance import FRAMES, SHAPES, network, precisions
from tvm_rnn import layers, loading
from tvm_rnn.cli import main
from tvm_rnn.compiler import records
from tvm_rnn.compiler.options import checked_options, choose_target
from tvm_rnn.compiler.tracing import program_of
from tvm_rnn.runtime import library
from tvm_rnn.runtime.net import open_library
from tvm_rnn.runtime.stream import usual_call
from tvm_rnn.tuning import counting
from tvm_rnn.tuning.tasks import Task, tasks_of
from tvm_rnn.tuning.whole import Whole

M7, M55 = "emulator:cortex-m7", "emulator:cortex-m55"


@pytest.mark.slow
def test_narrow_layers_are_chosen_for_their_flash_although_they_execute_more(tmp_path):
    options = {"shapes": SHAPES, "log": tmp_path, "target": "cortex-m7"}  # which names the emulator too
    result = tvm_rnn.tune(network(), seconds=3600, trials=0, tolerance=0.03, inputs=FRAMES, **options)[0]["model"]
    paths = {p: tvm_rnn.build(network(), tmp_path / f"{p}.a", precision=p, **options) for p in ("fp32", "auto")}
    assert precisions(paths["auto"]) == ["fp16", "int8"]
    assert result["error"] <= 0.03
    for end, path in zip(("before", "after"), paths.values(), strict=True):
        loaded = open_library(path, lambda: loading.connect(M7))
        assert usual_call(loaded, {"x": FRAMES["x"][0]}).instructions() == pytest.approx(result[end], rel=1e-3)
        loaded.session.close()
        assert result["memory"][end]["weights"] == library.read(path).manifest["memory"]["weights"]
    assert result["memory"]["after"]["flash"] < 0.4 * result["memory"]["before"]["flash"]
    assert {record.origin for record in records.read(tmp_path)} == {"counted"}


@pytest.mark.slow
def test_the_command_reports_instructions_and_flash_and_no_time(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx_models.gru_and_dense("m.onnx", hidden=48)
    np.savez("in.npz", x=np.random.default_rng(0).random((20, 1, 10)))
    line = f"tune m.onnx --device {M55} --tolerance 0.1 --input in.npz --trials 2 --seconds 3600 -o m.a --plot p.png"
    assert main(line.split()) == 0
    printed = capsys.readouterr().out
    assert "before, instructions" in printed and "passed: the errors are within the tolerance" in printed
    assert not re.search(r"\bus\b|speed|\btime|MHz|faster|(?<!not )cycles", printed)
    before, after, saved = (int(n.replace(",", "")) for n in re.search(r"^flash +(.*)", printed, re.M)[1].split())
    assert saved == before - after > before / 3
    assert after == pytest.approx(library.read(tmp_path / "m.a").manifest["memory"]["flash"], abs=64)


@pytest.mark.parametrize(("core", "is_searched"), [("m55", False), ("a55", True)])
def test_prefetching_is_not_searched(core, is_searched):
    options = checked_options(choose_target(f"cortex-{core}", None), None, 1, {"x": (1, 1, 128)})
    (task,) = tasks_of(program_of(layers.Dense(np.ones((128, 128))), options), options, {})
    task.prepare()
    assert any("prefetch" in name for name in task.schedule({})[2]) == is_searched


@pytest.mark.parametrize(
    ("others", "winner"),
    [
        ({1: (990, 1100, 100), 4: (990, 1000, 110)}, 2),
        ({1: (700, 1100, 100), 4: (990, 1000, 110)}, 1),
        ({1: (700, 1100, 100), 4: (710, 1000, 100)}, 4),
    ],
    ids=["trifles", "worth its flash", "nearly as good for nothing"],
)
def test_a_schedule_must_be_worth_its_memory(others, winner, tmp_path, monkeypatch):
    """Each option has scripted instructions, flash and RAM. The default is 2."""
    counts, made = {2: (1000, 1000, 100)} | others, {}

    def compile(task, prepared, path):
        made[path] = prepared.variants[0].layers[0]["choices"]["vectors"]
        return path

    def compile_whole(whole, log=()):
        made[path := tmp_path / f"whole{len(made)}"] = log[0].choices["vectors"] if log else 2
        return path

    def count(board, task, path):
        return counting._Count({}, counts[made[path]][0], counts[made[path]][1:])

    monkeypatch.setattr(Task, "compile", compile)
    monkeypatch.setattr(Whole, "compile", compile_whole)
    monkeypatch.setattr(library, "read", lambda _: library.Library({"memory": {}}, "", 0))
    monkeypatch.setattr(counting.CountingBoard, "_count", count)
    monkeypatch.setattr(counting.CountingBoard, "by_layer", lambda _, whole, path: {"embedding0": 1000})
    (result,) = tvm_rnn.tune(layers.Embedding(np.ones((3, 40))), M55, 200, log=tmp_path)
    assert (result["choices"], result["after"]) == ({"vectors": winner}, counts[winner][0])
    if winner == 2:  # nor does a build take it from a run that was cut short
        trials = [record for record in records.read(tmp_path) if not record.final]
        assert records.best(trials, trials[0].workload).choices == {"vectors": 2}
