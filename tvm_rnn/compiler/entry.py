"""Generates the model's part of entry.c: its sizes, and its kernel calls in order."""

from collections.abc import Iterator

from tvm_rnn import limits
from tvm_rnn.compiler import c_text
from tvm_rnn.compiler.calls import Buffer
from tvm_rnn.compiler.interface import Interface
from tvm_rnn.compiler.kernels import Step
from tvm_rnn.compiler.memory import Memory
from tvm_rnn.graph import Dim
from tvm_rnn.schedules.routine import Layout


class Entry:
    def __init__(self, interface: Interface, steps: list[Step], memory: Memory, threads: int) -> None:
        self.interface, self.steps, self.memory, self.threads = interface, steps, memory, threads
        self.outputs = list(interface.calls.outputs.values())
        self.shapes = [buffer.shape for buffer in interface.calls.inputs] + [tensor.shape for tensor in self.outputs]
        self.shapes += [state.final.shape for state in interface.states]
        self._dims = {dim: f"dim[{index}]" for index, dim in enumerate(interface.dims.values())}

    def source(self) -> str:
        counts = {
            "DIMS": len(self._dims),
            "INPUTS": len(self.interface.calls.inputs),
            "OUTPUTS": len(self.outputs),
            "STATES": len(self.interface.states),
            "SLOTS": len(self.memory.slots),
            "SHAPE_VALUES": sum(map(len, self.shapes)),
            "STREAMS": int(not self.interface.backwards),
            "THREADS": self.threads,
        }
        functions = {
            "int place(const int64_t *dim, int64_t *offset)": self._place(),
            "void describe(const int64_t *dim, int64_t *shapes, int64_t *state_bytes)": self._describe(),
            "int execute(const int64_t *dim, void **input, void *const *output, void *const *state, int resume, "
            "char *workspace, const int64_t *offset, int64_t threads, int64_t turn, "
            "int64_t *fault)": self._execute(),
        }
        lines = [f"enum {{ {', '.join(f'{name} = {count}' for name, count in counts.items())} }};"]
        lines += dict.fromkeys(map(self._prototype, self.steps))
        for signature, body in functions.items():
            lines += [f"static {signature} {{", *(f"  {line}" for line in body), "}"]
        return "\n".join(lines) + "\n"

    def _size(self, size: Dim) -> str:
        return c_text.size(size, self._dims)

    def _address(self, item: Buffer | Layout) -> str:
        area, number = self.memory.places[item]
        return {"slot": "workspace + offset[{}]", "constant": "constants + {}"}.get(area, area + "[{}]").format(number)

    def _argument(self, item: Buffer | Layout | Dim | None) -> str:
        return (
            "NULL" if item is None else self._address(item) if isinstance(item, Buffer | Layout) else self._size(item)
        )

    def _prototype(self, step: Step) -> str:
        types = ["void *" if a is None or isinstance(a, Buffer | Layout) else "int64_t" for a in step.arguments]
        result, context = ("int", ["int64_t threads", "int64_t turn"]) if step.call else ("void", [])
        return f"HIDDEN {result} {step.symbol}({', '.join(types + context)});"

    def _place(self) -> Iterator[str]:
        buffers = [item for item in self.memory.places if isinstance(item, Buffer)]
        extents = [dim for shape in self.shapes + [buffer.shape for buffer in buffers] for dim in shape]
        for dim in self._dims.values():
            yield f"if ({dim} < 0 || {dim} > {limits.TENSOR_ELEMENTS}) return {dim} < 0 ? BAD_DIMS : TOO_LARGE;"
        for extent in dict.fromkeys(map(self._size, extents)):
            yield f"if ({extent} < 0) return BAD_DIMS;"
        for size in dict.fromkeys(self._size(buffer.bytes) for buffer in buffers):
            yield f"if ({size} > {8 * limits.TENSOR_ELEMENTS}) return TOO_LARGE;"
        for a, b in self.interface.calls.equal_sizes:
            yield f"if ({self._size(a)} != {self._size(b)}) return BAD_DIMS;"
        yield "offset[0] = 0;"
        for number, slot in enumerate(self.memory.slots):
            size = "0"
            for candidate in dict.fromkeys(self._size(buffer.bytes) for buffer in slot):
                size = f"larger({size}, {candidate})"
            yield f"offset[{number + 1}] = offset[{number}] + aligned({size});"
        yield "return OK;"

    def _describe(self) -> Iterator[str]:
        for position, dim in enumerate(dim for shape in self.shapes for dim in shape):
            yield f"shapes[{position}] = {self._size(dim)};"
        for position, state in enumerate(self.interface.states):
            yield f"state_bytes[{position}] = {self._size(state.final.bytes)};"

    def _execute(self) -> Iterator[str]:
        calls = self.interface.calls
        for number, (spec, buffer) in enumerate(zip(calls.graph.inputs, calls.inputs, strict=True)):
            if number in self.memory.stand_ins:
                area = f"workspace + offset[{self.memory.stand_ins[number]}], {self._size(buffer.bytes)}"
                fill = self._size(spec.fill)
                stand_in = f"zeros({area})" if fill == "0" else f"filled({area}, {fill})"
                yield f"if (!input[{number}]) input[{number}] = {stand_in};"
            else:
                yield f"if (!input[{number}] && {self._size(buffer.bytes)} > 0) return NULL_ARGUMENT;"
        for number, tensor in enumerate(self.outputs):
            yield f"if (!output[{number}] && {self._size(tensor.buffer.bytes)} > 0) return NULL_ARGUMENT;"
        for step in self.steps:
            yield from self._call(step)
        for number, (buffer, _) in enumerate(self.outputs):
            if self.memory.places[buffer] != ("output", number):
                yield f"copy(output[{number}], {self._address(buffer)}, {self._size(buffer.bytes)});"
        # Last of all, so that a refused call leaves the state as it was.
        for number, state in enumerate(self.interface.states):
            yield f"if (state) copy(state[{number}], {self._address(state.final)}, {self._size(state.final.bytes)});"
        yield "return OK;"

    def _call(self, step: Step) -> Iterator[str]:
        arguments = list(map(self._argument, step.arguments))
        for number, (call, vector) in enumerate(self.interface.states):
            if call is step.call:
                position = list(call.inputs).index(f"{vector}0")
                arguments[position] = f"resume ? state[{number}] : {arguments[position]}"
        yield f"{step.symbol}({', '.join(arguments + ['threads, turn'] * bool(step.call))});"
        if step.call in self.interface.checks:
            scratch, _, limit = arguments[-3:]
            verdict, code = f"((int64_t *)({scratch}))", f"FIRST_CHECK + {list(self.interface.checks).index(step.call)}"
            yield f"if ({verdict}[0]) return fault[0] = {verdict}[1], fault[1] = {limit}, {code};"
