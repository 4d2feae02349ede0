"""Generates the model's part of entry.c: its sizes, and its program."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import groupby, takewhile
from operator import or_

from tvm_rnn.compiler.kernels import Invocation, Scheduled
from tvm_rnn.compiler.linking import c_text
from tvm_rnn.compiler.linking.interface import Interface, null_codes
from tvm_rnn.compiler.memory import Item, Placement
from tvm_rnn.compiler.program import Begin, Buffer, Choose, Copy, Learn, Repeat, Require, State, Statement, Update, View
from tvm_rnn.compiler.workspace import End
from tvm_rnn.model.packed import Offsets
from tvm_rnn.model.sizes import mentions
from tvm_rnn.model.tensor import Requirement
from tvm_rnn.ops.base import Dim
from tvm_rnn.runtime.cpu import FEATURES
from tvm_rnn.support import limits
from tvm_rnn.target import cores

_BIG = 1 << 128  # on aarch64, the third word of features is `has_big_core` in processor.c
_AREAS = {
    "constant": "(char *)constants + {}",
    "weights": "(char *)weights + {}",
    "input": "input[{}]",
    "output": "output[{}]",
}


class Entry:
    def __init__(self, interface: Interface, variants: Mapping[str, Scheduled], placement: Placement) -> None:
        """The variants are in the order that they are tried, by the prefix of their kernels' symbols."""
        self.interface, self.variants, self.placement = interface, variants, placement
        self.program, self.graph = interface.program, interface.program.graph
        self.outputs = list(self.program.outputs.values())
        self.shapes = [spec.shape for spec in self.graph.inputs]
        self.shapes += [output.tensor.shape for output in self.outputs]
        self.shapes += [state.tensor.shape for state in self.program.states]
        self._dims = {dim: f"dim[{index}]" for index, dim in enumerate(interface.dims.values())}
        self._names = self._dims | {counter: f"pass{n}" for n, counter in enumerate(self.graph.facts.counters)}
        self._names |= {size: f"learnt{n}" for n, size in enumerate(self.program.capacities)}
        if self.graph.framing:
            self._names[self.graph.framing.length] = "length"
        self._input_codes, self._first_output = null_codes(interface.manifest())

    def counts(self, threads: int, is_archive: bool) -> str:
        framing = self.graph.framing
        counts = {
            "DIMS": len(self._dims),
            "INPUTS": len(self.program.inputs),
            "OUTPUTS": len(self.outputs),
            "STATES": len(self.program.states),
            "SLOTS": len(self.placement.workspace.levels),
            "SHAPE_VALUES": sum(map(len, self.shapes)),
            "STREAMS": int(not self.program.facts.get("stream_refusal")),
            "OWES": int(bool(framing and framing.owes)),
            "QUEUES": int(bool(framing and framing.is_queued)),
            "NEEDS_STATE": int("needs_state" in self.program.facts),
            "FIRST_OUTPUT": self._first_output,
            "VARIANTS": len(self.variants),
        }
        targets = [variant.target for variant in self.variants.values()]
        bits = FEATURES.get(targets[0].architecture)  # a microcontroller has no system to ask
        needs = [sum(1 << bits[name] for name in target.features) if bits else 0 for target in targets]
        # A big core's variant gives way to a little one's with the same instructions.
        twins = {target.features for target in targets if target.is_little}
        needs = [n | _BIG * (t.features in twins and not t.is_little) for n, t in zip(needs, targets, strict=True)]
        little = ", ".join(hex(maker << 24 | part << 4) for maker, part in cores.LITTLE_PARTS)

        def words(bits: int) -> str:
            return "{" + ", ".join(hex(bits >> shift & 2**64 - 1) for shift in (0, 64, 128)) + "}"

        return (
            f"#define IS_ARCHIVE {int(is_archive)}\n#define THREADS {threads}\n"
            f"#define IS_BOUNDED {int(any(output.counted is not None for output in self.outputs))}\n"
            f"#define IS_FRAMED {int(bool(framing))}\n#define IS_SWAPPABLE {int(bool(self.graph.pool))}\n"
            f"enum {{ {', '.join(f'{name} = {count}' for name, count in counts.items())} }};\n"
            f"static const uint64_t NEEDED[][3] = {{{', '.join(map(words, needs))}}};\n"
            f"static const uint64_t EVER_NEEDED[] = {words(reduce(or_, needs))};\n"
            f"#define LITTLE_PARTS {little}\n"
        )

    def source(self) -> str:
        functions = {
            "int place(const int64_t *restrict dim, int64_t *offset)": self._place(),
            "void describe(const int64_t *restrict dim, int64_t *shapes, int64_t *state_bytes)": self._describe(),
            "int64_t stand_in(const int64_t *dim, int output)": self._stand_in(),
            "inline __attribute__((unused)) int64_t bound(const int64_t *dim, int output)": self._bound(),
            "INLINED int execute(const int64_t *dim, void **input, void *const *output, void *const *state, "
            "int resume, char *workspace, const int64_t *offset, int64_t threads, int64_t turn, "
            "int64_t length, int64_t *fault, int64_t *measured, const char *weights, int variant, "
            "Probe *probe)": self.execute(),
        }
        flags = ", ".join(str(int(output.is_final_state)) for output in self.outputs)
        lines = [f"static const char is_final_state[] = {{{flags}}};", *self.prototypes()]
        flags = ", ".join(str(int(output.counted is not None)) for output in self.outputs)
        lines.append(f"__attribute__((unused)) static const char is_bounded[] = {{{flags}}};")
        for signature, body in functions.items():
            lines += [f"static {signature} {{", *(f"  {line}" for line in body), "}"]
        return "\n".join(lines) + "\n"

    def prototypes(self) -> Iterator[str]:
        for prefix, variant in self.variants.items():
            yield from dict.fromkeys(_prototype(prefix, *item) for item in variant.invocations.items())
            yield from (_sharer(prefix, task) for task in variant.functions.tasks)

    def _size(self, size: Dim) -> str:
        return c_text.size(size, self._names)

    def _most(self, size: Dim) -> str:
        return self._size(self.program.most(size))

    def _start(self, item: Item) -> str:
        area, number = self.placement.places[item]
        if isinstance(item, State):
            return f"{'state' if item.in_place else 'resume'} ? (char *)state[{number}] : {self._address(item.initial)}"
        return self._in_workspace(item) if area == "workspace" else _AREAS[area].format(number)

    def _in_workspace(self, item: Item) -> str:
        assert isinstance(item, Buffer)
        return f"workspace + {self._end(End(self.placement.workspace.offsets[item]))}"

    def _end(self, end: End) -> str:
        start, level = end.offset
        free = "" if end.size is None else f" + aligned(larger({self._size(end.size.key)}, 0))"
        return (self._size(start) if level is None else f"offset[{level}] + {self._size(start)}") + free

    def _address(self, view: View) -> str:
        return f"(char *)({self._start(view.buffer)}) + {self._size(view.offset)}"

    def _require(self, requirement: Requirement) -> str:
        return (
            f"if (!{self._size(requirement.condition)}) return {self.interface.requirement_codes[requirement.message]};"
        )

    def _place(self) -> Iterator[str]:
        for dim in self._dims.values():
            yield f"if ({dim} < 0 || {dim} > {limits.TENSOR_ELEMENTS}) return {dim} < 0 ? BAD_DIMS : TOO_LARGE;"
        early = (each for each in self.graph.main.requirements if not self.graph.facts.is_measured(each.condition))
        yield from map(self._require, early)
        buffers = [item for item in self.placement.places if isinstance(item, Buffer)]
        for size in dict.fromkeys(self._most(buffer.bytes) for buffer in buffers):
            yield f"if ({size} > {8 * limits.TENSOR_ELEMENTS} || !is_addressable({size})) return TOO_LARGE;"
        workspace = self.placement.workspace
        for number, ends in enumerate(workspace.levels):
            yield f"offset[{number}] = {reduce('larger({}, {})'.format, map(self._end, ends))};"
        yield f"offset[SLOTS] = aligned({self._end(End(workspace.size))});"
        yield "return is_addressable(offset[SLOTS]) ? OK : TOO_LARGE;"

    def _describe(self) -> Iterator[str]:
        for position, dim in enumerate(dim for shape in self.shapes for dim in shape):
            yield f"shapes[{position}] = larger({self._most(dim)}, 0);"
        for position, state in enumerate(self.program.states):
            yield f"state_bytes[{position}] = larger({self._size(state.bytes)}, 0);"

    def _bound(self) -> Iterator[str]:
        for number, output in enumerate(self.outputs):
            if output.counted is not None:
                yield f"if (output == {number}) return {self._most(output.tensor.shape[output.counted])};"
        yield "return 0;"

    def _learn(self, size: Dim, address: str) -> Iterator[str]:
        """A count may come from a damaged state, and a buffer's size need not grow steadily with it."""
        name, later = self._size(size), list(takewhile(lambda own: own is not size, reversed(self.program.capacities)))
        yield f"int64_t {name}; copy(&{name}, {address}, sizeof {name});"
        yield f"if ({name} < 0 || {name} > {self._size(self.program.capacities[size])}) return WRONG_STATE;"
        sizes = [item.bytes for item in self.placement.places if isinstance(item, Buffer)]
        sizes += [output.bytes for output in self.outputs]
        ready = (each for each in sizes if mentions(each, size) and not any(mentions(each, own) for own in later))
        yield from dict.fromkeys(f"if ({self._size(each)} > {self._most(each)}) return TOO_LARGE;" for each in ready)

    def _is_in_place(self, number: int) -> bool:
        return self.placement.places[self.outputs[number].view.buffer] == ("output", number)

    def _stand_in(self) -> Iterator[str]:
        """An output needs none if it is only a copy, or if its kernels can be skipped."""
        for number, output in enumerate(self.outputs):
            if self._is_in_place(number) and output.view.buffer not in self.placement.skippable:
                yield f"if (output == {number}) return {self._most(output.bytes)};"
        yield "return 0;"

    def execute(self) -> Iterator[str]:
        yield "__attribute__((unused)) const void *update[STATES + 1] = {0};"
        for number, (spec, buffer) in enumerate(zip(self.graph.inputs, self.program.inputs, strict=True)):
            if number in self.placement.stand_ins:
                area = f"{self._in_workspace(buffer)}, {self._size(buffer.bytes)}"
                fill = self._size(spec.fill)
                filler = "one_sequence" if isinstance(spec, Offsets) else "filled"
                stand_in = f"zeros({area})" if fill == "0" else f"{filler}({area}, {fill})"
                yield f"if (!input[{number}]) input[{number}] = {stand_in};"
            elif number in self._input_codes:
                yield f"if (!input[{number}] && {self._most(buffer.bytes)} > 0) return {self._input_codes[number]};"
        yield "MARK(0);"
        yield from self._statements(self.program.statements)
        for number, output in enumerate(self.outputs):
            if output.counted is not None:
                yield f"measured[{number}] = {self._size(output.tensor.shape[output.counted])};"
            if not self._is_in_place(number):
                source = f"{self._address(output.view)}, {self._size(output.bytes)}"
                yield f"if (output[{number}]) copy(output[{number}], {source});"
        for number, state in enumerate(self.program.states):
            yield f"if (state && update[{number}]) copy(state[{number}], update[{number}], {self._size(state.bytes)});"
        yield "MARK(0);"
        yield "return OK;"

    def _statements(self, statements: Sequence[Statement]) -> Iterator[str]:
        for name, group in groupby(statements, lambda statement: statement.label.name):
            for statement in group:
                lines = self._statement(statement)
                purpose = self.placement.skippable.get(statement.writes[0].buffer) if statement.writes else None
                lines = ["if (!resume) {", *lines, "}"] if statement in self.placement.starting else lines
                yield from lines if purpose is None else [f"if (output[{purpose}]) {{", *lines, "}"]
            yield f"MARK({self.interface.stages[name]});"

    def _statement(self, statement: Statement) -> list[str]:
        tensors = list(map(self._address, [*statement.reads, *statement.writes]))
        match statement:
            case Require():
                return [self._require(statement.requirement)]
            case Learn():
                return list(self._learn(statement.size, tensors[0]))
            case Copy():
                return [f"copy({tensors[1]}, {tensors[0]}, {self._size(statement.bytes)});"]
            case Begin(reads=[]):  # a state is all zeros after its reset
                return [f"if (!state) zeros({tensors[0]}, {self._size(statement.state.bytes)});"]
            case Begin():
                size, (area, number) = (
                    self._size(statement.state.bytes),
                    self.placement.places[statement.reads[0].buffer],
                )
                absent = [f"if (!input[{number}]) zeros({tensors[1]}, {size}); else"] * (area == "input")
                return [*absent, f"copy({tensors[1]}, {tensors[0]}, {size});"]
            case Update() if statement.reads[0].buffer is statement.state:  # it was changed in place
                return []
            case Update():
                return [f"update[{self.placement.places[statement.state][1]}] = {tensors[0]};"]
            case Repeat():
                counter = self._size(statement.counter)
                test = " && ".join([f"{counter} < {self._size(statement.count)}", *(f"*({flag})" for flag in tensors)])
                return [f"for (int64_t {counter} = 0; {test}; {counter}++) {{", *self._statements(statement.body), "}"]
            case Choose():
                yes, no = map(self._statements, statement.arms)
                return [f"if (*({tensors[0]})) {{", *yes, "} else {", *no, "}"]
        return self._call(statement, tensors)

    def _call(self, statement: Statement, tensors: list[str]) -> list[str]:
        lines = []
        for number, (prefix, variant) in enumerate(self.variants.items()):
            symbol, sizes, own = variant.invocations[statement]
            arguments = [*tensors, *map(self._start, own), *map(self._size, sizes), *["threads, turn"] * bool(own)]
            test = f"if (variant == {number}) " * (number < len(self.variants) - 1)
            lines.append(f"{'else ' * bool(number)}{test}{prefix}{symbol}({', '.join(arguments)});")
        if statement in self.interface.checks:
            verdict, number = f"((int64_t *)({self._start(own[-1])}))", list(self.interface.checks).index(statement)
            blame = f"fault[0] = {verdict}[1], fault[1] = {self._size(sizes[-1])}"
            lines.append(f"if ({verdict}[0]) return {blame}, FIRST_CHECK + {number};")
        return lines


def _prototype(prefix: str, statement: Statement, invocation: Invocation) -> str:
    symbol, sizes, own = invocation
    types = ["void *"] * len([*statement.reads, *statement.writes, *own]) + ["int64_t"] * len(sizes)
    result, context = ("int", ["int64_t threads", "int64_t turn"]) if own else ("void", [])
    return f"HIDDEN {result} {prefix}{symbol}({', '.join(types + context)});"


def _sharer(prefix: str, task: str) -> str:
    """What a kernel calls to run a task on the caller's threads, as TIR cannot take a function's address."""
    return (
        f"HIDDEN int {prefix}{task}(void *, int64_t);\n"
        f"HIDDEN void {prefix}share_{task}(int64_t threads, int64_t count, void *variables) {{\n"
        f"  share(threads, count, (Task){{{prefix}{task}, variables}});\n}}"
    )
