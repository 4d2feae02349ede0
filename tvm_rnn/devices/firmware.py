"""An archive linked with firmware.c, and running on one of QEMU's boards for Cortex-M."""

import shutil
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvm_rnn.devices.process import ServerProcess
from tvm_rnn.devices.session import DEFAULT_TIMEOUT
from tvm_rnn.errors import Error
from tvm_rnn.support.files import scratch_folder
from tvm_rnn.target import toolchain

_MB = 1 << 20
_STACK = 256 * 1024
_SHIFT = 7  # an instruction advances the board's clock by 2 ** this many nanoseconds, which is more than two ticks
_FUNCTIONS = "plan", "state_size", "reset", "run", "flush", "profile", "weights_size", "pack_workspace_size", "pack"
_REQUEST, _ANSWER = struct.Struct("<3I"), struct.Struct("<q3I4x")
_ARGUMENT, _TENSOR = struct.Struct("<2q"), struct.Struct("<I60x")  # TVM FFI's, with just a DLTensor's address
_NONE, _INTEGER, _POINTER_TO_TENSOR = 0, 1, 7  # TVM FFI's type indices
_GAP, _GARBAGE = 64, 0xFF  # the bytes around each tensor, which as floats are NaNs
_SPIN, _SPIN_OVERHEAD = 0, 5


class Board(NamedTuple):
    machine: str
    vectors: int  # where the core looks after a reset
    memory: int  # its largest, which holds everything else
    size: int
    fpga: int


_AN547 = Board("mps3-an547", 0, 0x6000_0000, 1024 * _MB, 0x4930_2000)
BOARDS = {
    "cortex-m4": Board("mps2-an386", 0, 0x2100_0000, 16 * _MB, 0x4002_8000),
    "cortex-m7": Board("mps2-an500", 0, 0x6000_0000, 16 * _MB, 0x4002_8000),
    "cortex-m33": Board("mps2-an505", 0x1000_0000, 0x8000_0000, 16 * _MB, 0x5030_2000),
    "cortex-m55": _AN547,
    "cortex-m85": _AN547,  # which has the same instructions
}


def qemu() -> str:
    if not (program := shutil.which("qemu-system-arm")):
        raise Error("the emulator cannot find qemu-system-arm: install Debian's qemu-system-arm")
    return program


class Firmware:
    """Tensors stay on the host, and each call takes its own to the board and back."""

    def __init__(self, name: str, core: str, archive: Path, prefix: str) -> None:
        self._name, self._board, self._lock = name, BOARDS[core], threading.Lock()
        self._check_room("the archive", archive.stat().st_size, self._board.size - _STACK)
        options = f"-machine {self._board.machine} -nodefaults -display none -semihosting -icount shift={_SHIFT}"
        with scratch_folder() as folder:
            image = _linked(folder, core, archive, prefix)
            self._process = ServerProcess(name, [qemu(), *options.split(), "-kernel", str(image)])
            self._start = int.from_bytes(self._process.exchange(b"", 4, DEFAULT_TIMEOUT), "little")
        passes = 100_000
        short, long = (self._call(_SPIN, [count])[1] for count in (0, passes))
        megahertz = round((long - short) / (2 * passes << _SHIFT) * 1000)  # which differs between boards and versions
        self._ticks_each = megahertz * 2**_SHIFT / 1000
        self._overhead = round(short / self._ticks_each) - _SPIN_OVERHEAD

    def call(self, function: str, arguments: Sequence[Any]) -> tuple[int, int]:
        """Its result, and the instructions that it executed."""
        value, ticks, seconds = self._call(1 + _FUNCTIONS.index(function), arguments)
        wraps = round((seconds * 1e9 / 2**_SHIFT * self._ticks_each - ticks) / 2**32)
        return value, round((ticks + wraps * 2**32) / self._ticks_each) - self._overhead

    def stop(self) -> None:
        self._process.stop()

    def _call(self, function: int, arguments: Sequence[Any]) -> tuple[int, int, int]:
        memory, places = self._laid_out(arguments)
        with self._lock:
            request = _REQUEST.pack(function, len(arguments), memory.size) + memory.tobytes()
            value, fault, *clocks = _ANSWER.unpack(self._process.exchange(request, _ANSWER.size, DEFAULT_TIMEOUT))
            if fault:
                self.stop()
                raise Error(f"{self._name}: the core faulted, with {fault & 0x7FFF_FFFF:#010x} in its CFSR")
            found = np.frombuffer(self._process.exchange(b"", memory.size, DEFAULT_TIMEOUT), np.uint8)
        for place, tensor in places:
            memory[place] = tensor.reshape(-1).view(np.uint8)[:] = found[place]
        if not np.array_equal(memory, found):
            raise Error(f"{self._name}: the library wrote outside its buffers")
        return value, *clocks

    def _laid_out(self, arguments: Sequence[Any]) -> tuple[np.ndarray, list[tuple[slice, np.ndarray]]]:
        """The memory of a call, and each tensor's place in it."""
        size, packed, places = _ARGUMENT.size * len(arguments), [], []
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                header = size + -size % 64  # packed weights must keep their alignment
                start = header + _TENSOR.size + _GAP
                places.append((slice(start, start + argument.nbytes), argument))
                packed.append(_ARGUMENT.pack(_POINTER_TO_TENSOR, self._start + header))
                size = start + argument.nbytes + _GAP
            else:
                packed.append(_ARGUMENT.pack(_NONE if argument is None else _INTEGER, argument or 0))
        self._check_room("this call", size, self._board.memory + self._board.size - self._start)
        memory = np.full(size, _GARBAGE, np.uint8)
        memory.data[: _ARGUMENT.size * len(packed)] = b"".join(packed)
        for place, tensor in places:
            _TENSOR.pack_into(memory.data, place.start - _GAP - _TENSOR.size, self._start + place.start)
            memory[place] = tensor.reshape(-1).view(np.uint8)
        return memory, places

    def _check_room(self, thing: str, size: int, room: int) -> None:
        if size > room:
            remedy = "use a smaller model or a shorter input"
            remedy += ", or emulator:cortex-m55, whose board has more" * (self._board != _AN547)
            raise Error(f"{self._name}: {thing} needs {size:,} bytes, but the board has room for {room:,}: {remedy}")


def _linked(folder: Path, core: str, archive: Path, prefix: str) -> Path:
    board, names = BOARDS[core], [f"tvm_rnn_{prefix}_ffi_{name}" for name in _FUNCTIONS]
    definitions = f"#define FPGA {board.fpga}u\n#define FUNCTIONS(each) {' '.join(f'each({name})' for name in names)}\n"
    source, script = folder / "firmware.c", folder / "firmware.ld"
    source.write_text(definitions + Path(__file__).with_name(source.name).read_text("utf-8"), "utf-8")
    script.write_text(
        f"""ENTRY(start) EXTERN({names[0]})
        SECTIONS {{
          .vectors {board.vectors} : {{ KEEP(*(.vectors)) }}
          stack_top = {board.memory + _STACK};
          .image {board.memory + _STACK} : {{ *(.text* .rodata* .data* .bss*) }}
          memory = ALIGN(64);
          /DISCARD/ : {{ *(.ARM.exidx*) }}
        }}""",
        "utf-8",
    )
    return toolchain.link_firmware(source, core, script, archive)
