"""The benchmark rows. Each is one ONNX node with fixed sizes, whose state goes in and comes out."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx


class Row(NamedTuple):
    name: str
    cell: str
    inputs: int
    units: int
    steps: int
    batch: int = 1
    traced_steps: int = 0  # on aarch64, where a whole sequence would take too long to simulate
    directions: int = 1
    reset_before: bool = False

    @property
    def order(self) -> str:
        return {"RNN": "h", "GRU": "zrn", "LSTM": "iofg"}[self.cell]

    @property
    def states(self) -> list[str]:
        return ["h", "c"] if self.cell == "LSTM" else ["h"]

    def weights(self) -> dict[str, np.ndarray]:
        rng, rows = np.random.default_rng(0), len(self.order) * self.units
        shapes = {"W": (rows, self.inputs), "R": (rows, self.units), "B": (2 * rows,)}
        return {
            name: rng.uniform(-1, 1, (self.directions, *shape)).astype("f4") / self.units**0.5
            for name, shape in shapes.items()
        }

    def feeds(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(1)
        shapes = {"x": (self.steps, self.batch, self.inputs)} | {
            f"{s}0": (self.directions, self.batch, self.units) for s in self.states
        }
        return {name: rng.uniform(-1, 1, shape).astype("f4") for name, shape in shapes.items()}

    def write_onnx(self, folder: Path) -> Path:
        attributes = {"hidden_size": self.units, "direction": ["forward", "bidirectional"][self.directions - 1]}
        attributes |= {"linear_before_reset": int(not self.reset_before)} if self.cell == "GRU" else {}
        x, *states = feeds = self.feeds()
        outputs = ["y", *(f"{state}_n" for state in self.states)]
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(self.cell, [x, "W", "R", "B", "", *states], outputs, self.name, **attributes)],
            self.name,
            [
                onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)
                for name, array in feeds.items()
            ],
            [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
            [onnx.numpy_helper.from_array(array, name) for name, array in self.weights().items()],
        )
        path = folder / f"{self.name}.onnx"
        onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), path)
        return path

    def in_order(self, array: np.ndarray, order: str) -> np.ndarray:
        """[directions, gates * units, ...] with the gates of another framework."""
        gates = np.split(array, len(order), axis=1)
        return np.concatenate([gates[self.order.index(gate)] for gate in order], axis=1)

    def write_ncnn(self, folder: Path, int8: bool = False) -> Path:
        order = {"RNN": "h", "GRU": "rzn", "LSTM": "ifog"}[self.cell]
        w, r, b = self.weights().values()
        w, r, from_x, from_h = (self.in_order(array, order) for array in (w, r, *np.split(b, 2, axis=1)))
        n = 2 * self.units
        bias = (
            np.hstack([(from_x + from_h)[:, :n], from_x[:, n:], from_h[:, n:]])
            if self.cell == "GRU"
            else from_x + from_h
        )
        scales = [127 / np.abs(matrix).max(axis=2, keepdims=True) for matrix in (w, r)] if int8 else []
        if int8:
            w, r = (np.rint(matrix * scale).astype(np.int8) for matrix, scale in zip((w, r), scales, strict=True))
        tagged = [
            np.uint32(0x000D4B38 * (a.dtype == np.int8)).tobytes() + a.tobytes() + bytes(-a.nbytes % 4)
            for a in (w, bias, r)
        ]
        path = folder / f"{self.name}{'_int8' * int8}.param"
        path.with_suffix(".bin").write_bytes(b"".join(tagged + [scale.tobytes() for scale in scales]))
        inputs, outputs = list(self.feeds()), ["y", *(f"{state}_n" for state in self.states)]
        options = f"0={self.units} 1={w.size} 2={2 * (self.directions - 1)} 8={2 * int8}"
        lines = [f"Input {name} 0 1 {name}" for name in inputs]
        lines += [f"{self.cell} layer {len(inputs)} {len(outputs)} {' '.join(inputs + outputs)} {options}"]
        path.write_text("\n".join(["7767517", f"{len(lines)} {2 * len(inputs)}", *lines, ""]))
        return path


SUITE = [
    Row("amp", "LSTM", 2, 20, 512, traced_steps=128),
    Row("bands", "GRU", 8, 8, 1, batch=33, traced_steps=1),
    Row("rnnoise", "GRU", 114, 96, 1, traced_steps=1, reset_before=True),
    Row("dtln", "LSTM", 257, 128, 1, traced_steps=1),
    Row("nsnet2", "GRU", 400, 400, 1, traced_steps=1),
    Row("gru128", "GRU", 128, 128, 100, traced_steps=16),
    Row("g2p", "GRU", 256, 256, 16, traced_steps=4),
    Row("ocr", "LSTM", 288, 48, 64, traced_steps=12, directions=2),
    Row("batched", "LSTM", 256, 256, 50, batch=8, traced_steps=1),
    Row("large", "LSTM", 512, 512, 48),
]
TRACED = [row._replace(steps=row.traced_steps) for row in SUITE if row.traced_steps]


def other_sizes(seed: int) -> list[Row]:
    """The suite with every width, length and batch moved at random by up to a third."""
    rng = np.random.default_rng(seed)

    def moved(size: int) -> int:
        return 1 if size == 1 else max(2, round(size * rng.uniform(0.67, 1.33)))

    rows = [
        row._replace(**{field: moved(getattr(row, field)) for field in ("inputs", "units", "steps", "batch")})
        for row in SUITE
    ]
    return [row._replace(name=f"{row.cell.lower()}_{row.inputs}_{row.units}_t{row.steps}_b{row.batch}") for row in rows]
