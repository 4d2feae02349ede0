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

    @property
    def matrix_sizes(self) -> tuple[int, int]:
        """How many weights multiply the input, and how many the state, in one direction."""
        gates = len(self.order) * self.units
        return gates * self.inputs, gates * self.units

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


def other_sizes(seed: int, suite: list[Row] = SUITE) -> list[Row]:
    """A suite with every width, length and batch moved at random by up to a third."""
    rng = np.random.default_rng(seed)

    def moved(size: int) -> int:
        return 1 if size == 1 else max(2, round(size * rng.uniform(0.67, 1.33)))

    rows = [
        row._replace(**{field: moved(getattr(row, field)) for field in ("inputs", "units", "steps", "batch")})
        for row in suite
    ]
    return [row._replace(name=f"{row.cell.lower()}_{row.inputs}_{row.units}_t{row.steps}_b{row.batch}") for row in rows]
