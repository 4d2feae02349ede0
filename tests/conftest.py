import gc
import io
import itertools
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.support import native, reuse

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import tvm_rnn
from tvm_rnn.compiler import pipeline, records
from tvm_rnn.compiler.linking.link import link
from tvm_rnn.compiler.options import Options
from tvm_rnn.runtime import inputs as checks
from tvm_rnn.runtime import library
from tvm_rnn.target import targets
from tvm_rnn.target.microcontrollers import MICROCONTROLLERS

TARGETS = {"local": "host", "emulator": "cortex-a55", "emulator:cortex-a53": "aarch64"}
TARGETS |= {f"emulator:{core}": core for core in ("cortex-a7", "cortex-a8", *MICROCONTROLLERS)}


def suffix(device):
    return ".a" if "cortex-m" in device else ".so"


def pytest_configure(config):
    reuse.install(config.cache.mkdir("builds"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Building for ARM takes several times as long, so a test's copy on the emulator is slow unless it is `quick`."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        is_emulated = any(isinstance(value, str) and value.startswith(("emulator", "cortex-")) for value in parameters)
        if is_emulated and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that PyTorch and ONNX have imported


class Choosing:
    """Builds a model of one layer with any of that layer's choices."""

    def __init__(self, model, device, **options):
        self._options = Options(targets.resolve(TARGETS[device]), **options)
        self._program = pipeline.program_of(model, self._options)
        default = pipeline.schedule(self._program, self._options, []).variants[0]
        self.space, self._workload = default.choices[self._program.calls[-1]].space, default.layers[0]["workload"]

    def compile(self, choices, path):
        record = records.Record(self._workload, choices, "measured", 1, 1, final=True)
        path.write_bytes(
            link(path.name, *pipeline.schedule(self._program, self._options, [[record]]), self._options)[0]
        )
        return path


@pytest.fixture(params=["local", "emulator"])
def device(request):
    return request.param


@pytest.fixture
def compiled(tmp_path):
    """Builds a model for a device and loads it there."""
    nets, numbers = [], itertools.count()

    def build_and_load(model, device="local", **options):
        options.setdefault("target", TARGETS[device])
        path = tmp_path / f"model{next(numbers)}{suffix(device)}"
        nets.append(tvm_rnn.load(tvm_rnn.build(model, path, **options), device))
        return nets[-1]

    yield build_and_load
    for net in nets:
        net.close()


@pytest.fixture
def models():
    """The folder of third-party models that docs/models.md lists."""
    if not (folder := os.environ.get("TVM_RNN_MODELS")):
        pytest.skip("set TVM_RNN_MODELS to the folder of third-party models")
    assert Path(folder).is_dir(), f"TVM_RNN_MODELS is {folder}, which is no folder"
    return Path(folder)


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")

    @cache
    def program(triple):
        native.compile_for(triple, folder, Path(__file__).parent / "support/guarded.c", "-o", triple)
        return folder / triple

    def each(model, device, calls, target=None, unwanted=((),), **options):
        """Builds once, and gives each call's outputs, or its Error. C against guard pages must give what Python gives.

        C makes each call once for each set of `unwanted` outputs, which it passes as NULL.
        """
        path = check.library = tvm_rnn.build(
            model, folder / f"model{suffix(device)}", target or TARGETS[device], **options
        )
        manifest, results, stdin, expected = library.read(path).manifest, [], b"", []
        with tvm_rnn.load(path, device) as net:
            for inputs in calls:
                try:
                    results.append(net.run(inputs))
                except tvm_rnn.Error as error:
                    results.append(error)
        if path.suffix == ".a":  # a microcontroller has no pages, so its emulator guards each buffer itself
            return results
        for (inputs, result), names in itertools.product(zip(calls, results, strict=True), unwanted):
            outputs = None if isinstance(result, tvm_rnn.Error) else result
            stdin += _guarded_call(manifest, inputs, outputs, names)
            expected += 2 * [outputs and b"".join(y.tobytes() for name, y in outputs.items() if name not in names)]
        counts = (len(manifest[part]) for part in ("dims", "inputs", "outputs"))
        written = io.BytesIO(native.execute(device, program(native.triple(device)), path, *counts, stdin=stdin))
        for data in expected:
            assert (written.read(4) != bytes(4)) == (data is None)
            assert data is None or written.read(len(data)) == data
        assert not written.read()
        return results

    def check(model, device, inputs, target=None, **options):
        (outputs,) = each(model, device, [inputs], target, **options)
        if isinstance(outputs, tvm_rnn.Error):
            raise outputs
        assert all(np.isfinite(array).all() for array in outputs.values())
        return outputs

    check.each, check.library = each, folder / "model.so"
    return check


def _guarded_call(manifest, inputs, outputs, unwanted):
    """As guarded.c reads it. A refused call has no `outputs` to take their sizes from, so it gets ample ones."""
    arrays = checks.checked_inputs(manifest["inputs"], inputs)
    dims = checks.all_sizes(manifest, {name: array.shape for name, array in arrays.items()})
    for spec in manifest["inputs"]:
        if spec["name"] not in arrays and all(isinstance(dims.get(d, d), int) for d in spec["shape"]):
            arrays[spec["name"]] = np.zeros([dims.get(d, d) for d in spec["shape"]], spec["dtype"])
    ordered = [arrays.get(spec["name"]) for spec in manifest["inputs"]]
    sizes = [-1 if array is None else array.nbytes for array in ordered]
    for name in (spec["name"] for spec in manifest["outputs"]):
        sizes.append(-1 if name in unwanted else outputs[name].nbytes if outputs else 1 << 14)
    parts = np.array([*dims.values(), *sizes], np.int64), *(array for array in ordered if array is not None)
    return b"".join(part.tobytes() for part in parts)
