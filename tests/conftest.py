import itertools
import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import tvm_rnn

TARGETS = {"local": "host", "emulator": "cortex-a55", "emulator:cortex-a53": "aarch64"}


@pytest.fixture(params=["local", "emulator"])
def device(request):
    return request.param


@pytest.fixture
def compiled(tmp_path):
    """Builds a model for a device and loads it there."""
    nets, numbers = [], itertools.count()

    def build_and_load(model, device="local", **options):
        options.setdefault("target", TARGETS[device])
        nets.append(tvm_rnn.load(tvm_rnn.build(model, tmp_path / f"model{next(numbers)}.so", **options), device))
        return nets[-1]

    yield build_and_load
    for net in nets:
        net.close()


@pytest.fixture
def models():
    """The folder of third-party models that docs/models.md lists."""
    folder = os.environ.get("TVM_RNN_MODELS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set TVM_RNN_MODELS to the folder of third-party models")
    return Path(folder)
