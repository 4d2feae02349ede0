"""An aarch64 board made of QEMU, our RPC server and TVM's stock tracker, all on loopback."""

import asyncio
import shutil
import socket
import subprocess
import threading
from contextlib import closing
from functools import cache
from pathlib import Path

from tvm.rpc.base import random_key
from tvm.rpc.tracker import TrackerServerHandler

from tvm_rnn.devices.bundle import AARCH64_ROOT, server_bundle, server_command
from tvm_rnn.devices.link import Link
from tvm_rnn.devices.probe import CORE_VARIABLE
from tvm_rnn.devices.process import ServerProcess
from tvm_rnn.devices.sockets import CONNECT_SECONDS, LOOPBACK, Endpoint
from tvm_rnn.devices.tracker import Tracker
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.target import cores, llvm, targets

DEFAULT_CORE = "cortex-a76"
# The program, its libraries and their package, and the models that stand in for cores which it lacks, plainest first.
_QEMUS = {
    "aarch64": ("qemu-aarch64", AARCH64_ROOT, "libstdc++6-arm64-cross", ("cortex-a53", "cortex-a76")),
    "armv7": ("qemu-arm", Path("/usr/arm-linux-gnueabihf"), "libc6-armhf-cross", ("cortex-a8", "cortex-a7")),
}

_lock = threading.Lock()
_running: dict[tuple[str, ...], tuple[ServerProcess, Endpoint]] = {}


def is_microcontroller(core: str) -> bool:
    return core.startswith("cortex-m")


def is_32_bit(core: str) -> bool:
    return core == "armv7" or core in llvm.cores("armv7") - llvm.cores("aarch64")


def emulator_command(core: str) -> list[str]:
    """The command prefix that runs a dynamically linked program as `core` would."""
    program, root, package, stand_ins = _QEMUS["armv7" if is_32_bit(core) else "aarch64"]
    qemu = shutil.which(program)
    if qemu is None or not (root / "lib/libc.so.6").exists():
        missing = program if qemu is None else f"the libraries in {root}"
        raise Error(f"the emulator cannot find {missing}: install Debian's qemu-user and {package}")
    return [qemu, "-cpu", _nearest_model(qemu, core, stand_ins), "-L", str(root)]


def emulated_server(name: str, core: str) -> tuple[ServerProcess, Endpoint]:
    """The server for `core`, which starts on first use and stays until this process ends."""
    if is_microcontroller(core):
        raise Error(f"{name} cannot serve a tracker, as it has no operating system: name it as the device itself")
    if is_32_bit(core):
        raise Error(f"{name} only runs and verifies libraries: tuning and serving need TVM, which has no 32-bit wheels")
    # QEMU may run another model in the place of this core. The probe finds the name here, even through a tracker.
    qemu = *emulator_command(core), "-E", f"{CORE_VARIABLE}={core}"
    with _lock:
        if qemu not in _running or not _running[qemu][0].is_running():
            server = ServerProcess(name, [*qemu, *server_command(server_bundle("aarch64"))])
            _running[qemu] = server, server.start_serving()
        return _running[qemu]


def link_to_emulator(name: str, core: str) -> Link:
    _, server = emulated_server(name, core)
    # The server takes many sessions at once, so it is offered to the tracker anew for each.
    with _lock, closing(Tracker(LOOPBACK, _tracker_port())) as tracker:
        tracker.offer(core, *server)
        granted = tracker.request(core, CONNECT_SECONDS)
    if granted is None:
        raise Error(f"{name}: its tracker gave no answer in {CONNECT_SECONDS} s")
    return Link(name, granted)


@cache
def _tracker_port() -> int:
    """Starts the tracker in a thread: a process would have to import TVM again, and could outlive this one."""
    listener = socket.create_server((LOOPBACK, 0))

    def run() -> None:
        asyncio.set_event_loop(asyncio.new_event_loop())
        TrackerServerHandler(listener, stop_key=random_key("tracker")).run()

    threading.Thread(target=run, name="tvm-rnn tracker", daemon=True).start()
    return listener.getsockname()[1]


@cache
def _nearest_model(qemu: str, core: str, stand_ins: tuple[str, ...]) -> str:
    if core not in {"aarch64", "armv7", *llvm.cores("aarch64"), *llvm.cores("armv7")}:
        raise mismatch("emulator core", "aarch64 or an LLVM core name such as cortex-a53 or cortex-a76", repr(core))
    needed = _features(core)
    if core in subprocess.run([qemu, "-cpu", "help"], capture_output=True, text=True).stdout.split():
        return core
    model = next((model for model in stand_ins if needed <= _features(model)), "max")
    if cores.named(core).like != cores.A55:
        return model
    maker, (part, *_) = next(iter(cores.named(core).parts.items()))  # by which a library knows a little core
    return f"{model},midr={maker << 24 | 0xF << 16 | part << 4:#x}"


def _features(core: str) -> frozenset[str]:
    target = targets.resolve(core)
    return target.features | (llvm.features(target.architecture, core) & {"sve"})
