"""Each microkernel family against its plain loop, and each pipeline's order of instructions against the equations."""

import re

import numpy as np
import pytest

import tvm_rnn
from tests.kernels.test_precision import quantized
from tests.support import native
from tests.support.reference import ACTIVATIONS, Layer, assert_close
from tvm_rnn import layers
from tvm_rnn.compiler import records
from tvm_rnn.ops.linear import HALF_PEAK, halve
from tvm_rnn.runtime import library
from tvm_rnn.schedules.matmul.families import FAMILIES, choose_family
from tvm_rnn.schedules.weights.formats import FP16, INT8
from tvm_rnn.target import targets

# A family, a target that gets it, and the instruction that shows it. vpdpbusd is in test_precision.py.
CASES = [
    *(("float32", core, r"fmla\s+v\d+\.4s") for core in ("cortex-a53", "cortex-a55", "cortex-a76")),
    *(("half", core, r"fmla\s+v\d+\.8h") for core in ("cortex-a55", "cortex-a76")),
    *(("fcvtl", core, "fcvtl2") for core in ("cortex-a53", "cortex-a72")),
    *(("sdot", core, "sdot") for core in ("cortex-a55", "cortex-a76")),
    *(("smlal", core, "smlal2") for core in ("cortex-a53", "cortex-a72")),
    ("smmla", "cortex-a710", "smmla"),
    ("smull", "aarch64,cortex-a76", "addp"),
    ("vmla", "cortex-a8", r"vmla.f32\s+q\d+, q\d+, d\d+\["),
    ("vcvt", "cortex-a7", r"vcvt.f32.f16\s+q"),
    ("vmlal", "cortex-a8", "vpadal.s16"),
    ("vfma", "cortex-m55", r"vfma.f32\s+q\d, q\d, r"),
    ("vfma.f16", "cortex-m55", r"vfma.f16\s+q\d, q\d, r"),
    ("vmladava", "cortex-m55", "vmla(da)?va.s8"),
    *(("float32", core, r"vldr\s+d15") for core in ("cortex-m4", "cortex-m7")),
    *(("vcvtb", core, "vcvtt.f32.f16") for core in ("cortex-m4", "cortex-m7")),
    *(("smlad", core, "smlad") for core in ("cortex-m4", "cortex-m7")),
    ("float32", "haswell", "vfmadd"),
    ("vcvtph2ps", "haswell", "vcvtph2ps"),
    ("vpmaddubsw", "haswell", "vpmaddubsw"),
    ("shifts", "x86-64-v2", "psrad"),
]
BY_NAME = {family.name: family for family in FAMILIES}


def device_of(core):
    return f"emulator:{core.partition(',')[0]}" if "cortex" in core else "local"


def in_half_precision(x, weight):
    """Rounds after every multiply-add, within blocks of 32 that are scaled by a power of two."""
    total, weight = 0, weight.astype(np.float16).astype(np.float64)
    for start in range(0, x.shape[-1], 32):
        block, sums = x[..., start : start + 32], 0
        scale = 2 ** np.floor(np.log2(np.abs(block).max(axis=-1, keepdims=True).astype(np.float64))) / HALF_PEAK
        for k in range(block.shape[-1]):
            term = (block[..., k : k + 1] / scale).astype(np.float16) * weight[:, start + k]
            sums = (sums + term).astype(np.float16)
        total = total + sums * scale
    return total


def plain_loop(family, x, weight):
    if family.convert is halve:
        return in_half_precision(x, weight)
    if family.format.precision == "int8":
        if family.row_scales:
            return quantized(x, size=x.shape[-1]) @ quantized(weight, size=x.shape[-1]).T
        padded = np.pad(x, [(0, 0), (0, 0), (0, x.shape[-1] % 2)])
        return quantized(padded, family.bounded_together)[..., : x.shape[-1]] @ quantized(weight).T
    return x.astype(np.float64) @ weight.astype("float16" if family.format.precision == "fp16" else "float32").T


def test_every_family_has_a_case():
    assert {name for name, *_ in CASES} | {"vpdpbusd"} == set(BY_NAME)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "core", "instruction", "is_level"),
    [(*case, is_level) for case in CASES for is_level in (False, True) if not is_level or BY_NAME[case[0]].instruction],
)
def test_a_family_equals_its_plain_loop_against_guard_pages(name, core, instruction, is_level, guarded):
    """Eleven rows take tiles of every height, and no size is a multiple of a vector, a word or a block."""
    format, rng = BY_NAME[name].format, np.random.default_rng(0)
    weight, bias, x = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in ((43, 107), 43, (11, 1, 107)))
    *others, plainest = targets.variants(core)
    weight[:, :32] /= 1 if is_level else 4  # level weights take one int8 scale a row
    family = choose_family(plainest.machine, format.fitted(weight), weight.size, len(x), [t.machine for t in others])
    assert (family.name, family.row_scales) == (name, is_level and name != "vpmaddubsw")
    y = guarded(layers.Dense(weight, bias), device_of(core), {"x": x}, core, precision=family.format.precision)["y"]
    np.testing.assert_allclose(y, plain_loop(family, x, weight) + bias, atol=1e-5)
    assert re.search(instruction, native.disassembly(guarded.library))


@pytest.mark.slow
def test_fp16_multiplication_takes_inputs_of_any_size(compiled):
    rng = np.random.default_rng(0)
    weight = rng.uniform(-1, 1, (24, 70)).astype(np.float16).astype(np.float32)
    sizes = np.array([1e-30, 1e-8, 1, 7e4, 1e9, 1e36, 1, 1, 1, 0])[:, None, None]
    x = (rng.uniform(-1, 1, (10, 1, 70)) * sizes).astype(np.float32)
    weight[0, 32:64], x[6, 0, 40] = 0, 1e20  # an outlier spoils no block but its own
    x[7, 0, 3], x[8, 0, 69] = np.inf, np.nan
    y = compiled(layers.Dense(weight), "emulator", precision="fp16").run({"x": x})["y"]
    expected, finite = x.astype(np.float64) @ weight.T, [0, 1, 2, 3, 4, 5, 6, 9]
    assert (np.abs(y[finite] - expected[finite]) <= 1e-3 * (np.abs(x[finite]) @ np.abs(weight).T)).all()
    np.testing.assert_array_equal(y[7:9], expected[7:9])


def test_fp16_weights_whose_sums_could_overflow_are_widened(compiled):
    weight, x = np.full((50, 96), 60000.0), np.full((3, 1, 96), 1.999, np.float32)
    y = compiled(layers.Dense(weight), "emulator", precision="fp16").run({"x": x})["y"]
    np.testing.assert_allclose(y, x @ weight.T, rtol=1e-5)


@pytest.mark.slow
def test_directions_may_take_different_families(guarded):
    layer = Layer("RNN", 110, 40, bidirectional=True)
    layer.weights["weight_ih"][0, 0, 0] = 600
    feeds = layer.random_inputs(40, 2) | {"lengths": [40, 40]}
    found = guarded(layer.model, "emulator", feeds, precision="fp16", shapes={"x": (40, 2, 110)})
    assert_close(found, layer(**feeds), atol=5e-3)


@pytest.mark.slow
def test_a_recorded_tile_that_a_family_lacks_is_reported(tmp_path):
    workload = {"operator": "dense", "widths": [64, 40], "batch": "any", "precision": "fp16", "threads": 1}
    records.append(
        tmp_path, records.Record(workload | {"core": "cortex-a76"}, {"input.tile": "4x5"}, "measured", 1, 2, True)
    )
    tvm_rnn.build(layers.Dense(np.ones((40, 64))), tmp_path / "m.so", "cortex-a76", precision="fp16", log=tmp_path)
    assert "input.tile no longer applies" in library.read(tmp_path / "m.so").manifest["layers"][0]["schedule"]


@pytest.mark.slow
def test_the_largest_sums_that_fp16_multiplication_accepts_do_not_overflow(compiled):
    weight, x = np.full((50, 96), 15.5), np.full((1, 1, 96), 1.9999, np.float32)
    assert choose_family(targets.resolve("cortex-a55").machine, FP16.fitted(weight), weight.size, 1).name == "half"
    y = compiled(layers.Dense(weight), "emulator", precision="fp16").run({"x": x})["y"]
    np.testing.assert_allclose(y, x @ weight.T, rtol=1e-2)


@pytest.mark.parametrize("core", ["cortex-a53", "cortex-a55", "cortex-a76", "cortex-a8", "cortex-m4", "cortex-m55"])
@pytest.mark.parametrize("seed", range(3))
def test_random_cells_in_each_pipelines_order(core, seed, guarded):
    rng = np.random.default_rng([seed, *core.encode()])
    kind, (inputs, units, batch) = ["LSTM", "GRU", "GRU"][seed], map(int, rng.integers(1, [30, [60, 60, 9][seed], 7]))
    options = {"activation": str(rng.choice(list(ACTIVATIONS))), "clip": 3.0}
    options |= {"peepholes": True, "projection": 5} if kind == "LSTM" else {"reset_after": seed == 2}
    layer = Layer(kind, inputs, units, **options)
    feeds = layer.random_inputs(4, batch) | {"lengths": np.full(batch, 4)}
    assert_close(guarded(layer.model, device_of(core), feeds, core, shapes={"x": feeds["x"].shape}), layer(**feeds))


def test_saturated_gates_hold_a_memory_exactly_although_they_share_a_division(device, compiled):
    bias = np.repeat([-30.0, 30, 1, 30], 5)  # input shut, forget and output open
    net = compiled(layers.LSTM(np.zeros((20, 1)), np.zeros((20, 5)), bias), device)
    c0 = np.float32([[[1e-6, -0.3, 0, 7, -20]]])
    outputs = net.run({"x": np.zeros((1000, 1, 1)), "c0": c0})
    np.testing.assert_array_equal(outputs["c_n"], c0)
    assert outputs["h_n"][0, 0, 4] == -1


@pytest.mark.parametrize("core", ["cortex-a53", "cortex-a55"])
def test_in_order_cores_read_weights_64_bits_at_a_time_and_prefetch(core, tmp_path):
    model = layers.Dense(np.ones((64, 256)))
    code = native.disassembly(tvm_rnn.build(model, tmp_path / "m.so", core, shapes={"x": (1, 1, 256)}))
    counts = {name: len(re.findall(name, code)) for name in ("fmla", r"\.d\[1\], x", r"ld[rp]\s+q", "prfm")}
    assert counts[r"\.d\[1\], x"] >= counts["fmla"] > 10 * counts[r"ld[rp]\s+q"]
    assert counts["prfm"] >= counts["fmla"] / 4 > 0


def test_one_scale_a_row_is_chosen_only_where_it_costs_little():
    rng = np.random.default_rng(0)
    level, levels = rng.normal(size=(64, 257)).astype("f"), rng.integers(-127, 128, (64, 257)).astype("f")
    falling = np.geomspace(1, 0.01, 257, dtype="f")  # as for a spectrum, whose small weights meet large inputs
    assert INT8.fitted(level).has_row_scales
    assert not INT8.fitted(level * falling).has_row_scales
    stored = np.rint(levels * falling) * np.float32(0.37)  # a file's integers, with one scale
    assert INT8.fitted(stored).has_row_scales
    np.testing.assert_allclose(INT8.fitted(stored).rounded(stored), stored, rtol=3e-7)
