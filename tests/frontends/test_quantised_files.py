"""Generated quantised files of each format, against their own runtimes."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import tvm_rnn
from tests.frontends.test_ncnn import raw, tagged
from tests.frontends.test_ncnn_layers import int8, scales, written
from tests.frontends.test_quantised import agree, node, normal, save
from tests.frontends.test_tflite import TANH, lstm, variables
from tests.support.tflite_writer import Writer
from tvm_rnn.compiler import pipeline
from tvm_rnn.compiler.options import Options
from tvm_rnn.ops.linear import UNROUNDED, Grid
from tvm_rnn.target import targets

STRIDES = {"strideW": 1, "strideH": 1}


def codes(*shape):
    return np.random.default_rng(shape).integers(-127, 128, shape).astype(np.int8)


def grids(path, **options):
    """Of each layer's first product."""
    calls = pipeline.program_of(tvm_rnn.read(path), Options(targets.resolve("host"), **options)).calls
    layers = (call.operator for call in calls if call.operator.tuning_key)
    return [layer.cells[0].hidden.grid if hasattr(layer, "cells") else layer.dense.grid for layer in layers]


def assert_agrees(path, compiled, inputs, device="local"):
    """Rounding the inputs in any other way is a hundred times further off."""
    model = tvm_rnn.read(path)
    net = compiled(model, device, shapes={name: x.shape for name, x in inputs.items()})
    found, expected = net.run(inputs), model.reference()[1](inputs)
    errors = {
        name: np.abs(found[name] - y.astype(float)).max() / np.abs(y.astype(float)).max()
        for name, y in expected.items()
    }
    assert not {name: error for name, error in errors.items() if not error < 1e-5}


def weights(writer, *shape, axis=None):
    steps = 0.002 if axis is None else 0.002 + np.abs(normal(shape[axis])) / 100
    return writer.quantised(writer.constant(codes(*shape)), steps, axis=axis or 0)


@pytest.mark.slow
@pytest.mark.parametrize("asymmetric", [False, True])
def test_tflite_layers_that_round_each_row(asymmetric, tmp_path, compiled):
    writer, option = Writer(), {"asymmetricQuantizeInputs": asymmetric}
    x = writer.input("x", (2, 3, 40))
    gates = [weights(writer, 32, width) for width in [40] * 4 + [12] * 4]
    cell = [*gates, *[None] * 3, *(normal(32) + n / 9 for n in range(4)), weights(writer, 12, 32), normal(12)]
    rnn = [x, weights(writer, 33, 40), weights(writer, 33, 33), normal(33), *variables(writer, 2, 33)]
    outputs = [
        writer.node("FULLY_CONNECTED", [x, weights(writer, 30, 40, axis=0), normal(30)], "FullyConnected", **option),
        writer.node("BATCH_MATMUL", [x, weights(writer, 40, 30)], "BatchMatMul", **option),
        lstm(writer, x, cell, variables(writer, 2, 12, 32), fusedActivationFunction=TANH, **option),
        writer.node("UNIDIRECTIONAL_SEQUENCE_RNN", rnn, "SequenceRNN", fusedActivationFunction=TANH, **option),
    ]
    path = writer.save(tmp_path, *outputs)
    assert set(grids(path)) == {Grid(zero=None if asymmetric else 0)}
    assert_agrees(path, compiled, {"x": 5 * normal(2, 3, 40) + 0.5})


@pytest.mark.slow
def test_tflite_convolutions_round_each_image(tmp_path, compiled):
    writer = Writer()
    x, bias = writer.input("x", (2, 4, 3, 8)), normal(16)
    outputs = [
        writer.node("CONV_2D", [x, weights(writer, 16, 3, 3, 8, axis=axis), bias], "Conv2D", **STRIDES)
        for axis in (None, 0)
    ]
    depthwise = [x, weights(writer, 1, 3, 3, 8, axis=3), normal(8)]
    outputs.append(writer.node("DEPTHWISE_CONV_2D", depthwise, "DepthwiseConv2D", depthMultiplier=1, **STRIDES))
    transposed = [[2, 4, 3, 16], weights(writer, 16, 3, 3, 8, axis=0), x]
    outputs.append(writer.node("TRANSPOSE_CONV", transposed, "TransposeConv", **STRIDES))
    path = writer.save(tmp_path, *outputs)
    assert set(grids(path)) == {Grid(1, 0, is_met=True), Grid(1, is_met=True)}
    assert_agrees(path, compiled, {"x": normal(2, 4, 3, 8) * np.float32([1, 30])[:, None, None, None] + 0.1})


@pytest.mark.slow
def test_tflite_integers_pass_from_layer_to_layer(tmp_path, compiled, device):
    writer = Writer()

    def layer(kind, inputs, grid, *options, **fields):
        return writer.quantised(writer.node(kind, inputs, *options, dtype="int8", **fields), *grid)

    def bias(count, step):
        return writer.quantised(writer.constant(codes(count).astype(np.int32)), step * 0.002)

    first, second = (0.0131, -128), (0.031, 9)
    x = writer.quantised(writer.input("x", (8, 6, 4, 8), "int8"), 0.0213, -20)
    y = layer("CONV_2D", [x, weights(writer, 16, 3, 3, 8), bias(16, 0.0213)], first, "Conv2D", **STRIDES)
    y = layer("MAX_POOL_2D", [y], first, "Pool2D", strideW=2, strideH=2, filterWidth=2, filterHeight=2)
    y = layer("RESHAPE", [y, [8, 96]], first)
    y = layer("FULLY_CONNECTED", [y, weights(writer, 50, 96), bias(50, first[0])], second, "FullyConnected")
    path, inputs = writer.save(tmp_path, y), {"x": codes(8, 6, 4, 8) // 2}
    assert [grid.zero for grid in grids(path)] == [-20, -128]
    model = tvm_rnn.read(path)
    steps = np.abs(compiled(model, device).run(inputs)["y0"] - model.reference()[1](inputs)["y0"].astype(int))
    assert steps.max() <= 1 and steps.mean() < 0.02


@pytest.mark.slow
def test_ncnn_layers(tmp_path, compiled):
    rows = [
        ("Convolution x: 0=32 1=3 4=1 5=1 6=1152 8=2", int8(1152), raw(32), scales(32), scales(1, 200)),
        ("ConvolutionDepthWise x: 0=4 1=2 6=16 7=4 8=1", int8(16), scales(4), scales(1, 50)),
        ("InnerProduct u: 0=40 2=1200 8=2", int8(1200), scales(40), scales(1, 50)),
        ("Gemm m: 3=1 5=1 6=1 8=3 9=7 10=4 18=2", int8(21), tagged(3), scales(1)),
        ("Gemm m: 2=1 5=1 8=3 9=4 18=2", int8(12), scales(1)),
        ("Gemm m: 4=1 7=3 9=4 18=2", int8(12), scales(3)),
        ("Gemm m n: 18=2",),
        ("GRU n: 0=20 1=240 8=2", int8(240), tagged(80), int8(1200), scales(60), scales(60, 500)),
        ("LSTM n: 0=3 1=64 3=4 8=2", int8(64), tagged(16), int8(48), tagged(12), scales(16), scales(16)),
        ("RNN n: 0=4 1=16 8=2", int8(16), tagged(4), int8(16), scales(4), scales(4)),
        ("MultiHeadAttention n: 0=4 1=2 2=16 18=2", *(int8(16) + raw(4) for _ in range(4)), scales(13)),
    ]
    path, shapes = written(tmp_path, rows)
    assert_agrees(path, compiled, {name: 3 * normal(*shape) for name, shape in shapes.items()})


def test_onnx_inputs_keep_their_grid_or_stay_as_they_are(tmp_path, compiled, device):
    """A few large inputs count for nothing, so any fresh scale would lose the others."""
    nodes = [
        node("DequantizeLinear", ["m", "step"], ["w"]),
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["d"]),
        node("MatMul", ["d", "w"], ["y"]),
        node("MatMul", ["x", "w"], ["unrounded"]),
    ]
    constants = {"m": codes(96, 48), "step": np.float32(0.002), "scale": np.float32(0.05), "zero": np.uint8(100)}
    inputs = {"x": normal(1, 96)}
    constants["m"][::32], inputs["x"][:, ::32] = 0, 7
    path = save(tmp_path / "m.onnx", nodes, inputs, constants, [("y", "float32"), ("unrounded", "float32")])
    assert grids(path) == [Grid(constants["scale"], -28, is_met=True), UNROUNDED]
    agree(compiled(tvm_rnn.read(path), device), path, inputs, 1e-5, optimised=False)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["local", "emulator:cortex-m55"])
@pytest.mark.parametrize("steps", [1, 4])
def test_onnx_runtimes_lstm_rounds_a_batch_together(steps, device, tmp_path, compiled):
    names = ["x", "w", "r", "", "", "h", "", "", "step", "zero", "step", "its zero"]
    nodes = [node("DynamicQuantizeLSTM", names, ["y"], hidden_size=20, domain="com.microsoft")]
    constants = {"w": codes(1, 24, 80), "r": codes(1, 20, 80), "step": np.float32([0.004]), "zero": np.int8([0])}
    constants["its zero"] = constants["zero"]  # ONNX Runtime cannot share one
    inputs = {"x": 5 * normal(steps, 19, 24), "h": normal(1, 19, 20)}
    path = save(tmp_path / "m.onnx", nodes, inputs, constants)
    agree(compiled(tvm_rnn.read(path), device), path, inputs, 1e-5)


def test_a_stream_keeps_the_grid_through_its_history(tmp_path, compiled):
    nodes = [
        node("DequantizeLinear", ["k", "step"], ["w"]),
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["d"]),
        node("Conv", ["d", "w"], ["y"], pads=[2, 0]),
    ]
    constants = {"k": codes(40, 36, 3), "step": np.float32(0.002), "scale": np.float32(0.01), "zero": np.int8(-7)}
    x = normal(1, 36, 8)
    path = save(tmp_path / "m.onnx", nodes, {"x": x}, constants)
    assert grids(path, stream={"x": 2}) == [Grid(constants["scale"], -7, is_met=True)]
    model = tvm_rnn.read(path)
    stream = compiled(model, stream={"x": 2}).stream()
    found = np.concatenate([stream.run({"x": chunk})["y"] for chunk in np.split(x, 4, 2)], 2)
    np.testing.assert_allclose(found, model.reference()[1]({"x": x})["y"], atol=1e-5)


def test_tflite_rounds_halves_as_its_reference_kernels_do(tmp_path, compiled):
    writer = Writer()
    x, real = writer.quantised(writer.input("x", (256,), "int8"), 0.25, -20), writer.input("real", (256,))
    outputs = [
        writer.quantised(writer.node("QUANTIZE", [source], dtype="int8"), scale, 1)
        for source, scale in ((x, 0.5), (x, 1.0), (x, 0.11), (x, 0.7), (real, 0.5))
    ]
    ramp = np.arange(-128, 128)
    path, inputs = writer.save(tmp_path, *outputs), {"x": ramp.astype("i1"), "real": ramp.astype("f") / 8}
    litert = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    for index, array in zip((x, real), inputs.values(), strict=True):
        litert.set_tensor(index, array)
    litert.invoke()
    for found, index in zip(compiled(tvm_rnn.read(path)).run(inputs).values(), outputs, strict=True):
        np.testing.assert_array_equal(found, litert.get_tensor(index))


@pytest.mark.slow
def test_cells_that_are_lifted_from_loops_keep_their_grids(models):
    path = models / "keras_captcha_ocr/ocr_dr.tflite"
    calls = pipeline.program_of(tvm_rnn.read(path), Options(targets.resolve("host"))).calls
    cells = [cell for call in calls for cell in getattr(call.operator, "cells", ())]
    assert [(cell.input.grid, cell.hidden.grid) for cell in cells] == [(Grid(), Grid())] * 4
