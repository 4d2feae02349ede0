"""An aarch64 board made of QEMU, our RPC server and TVM's stock tracker, all on loopback."""

import asyncio
import shutil
import socket
import subprocess
import threading
from contextlib import closing
from functools import cache

import tvm
from tvm.rpc.base import random_key
from tvm.rpc.tracker import TrackerServerHandler
from tvm.target import codegen

from tvm_rnn.devices.bundle import AARCH64_ROOT, has_cross_libraries, server_bundle, server_command
from tvm_rnn.devices.link import Link
from tvm_rnn.devices.process import ServerProcess
from tvm_rnn.devices.sockets import CONNECT_SECONDS, LOOPBACK, Endpoint
from tvm_rnn.devices.tracker import Tracker
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.runtime.cpu import AARCH64_FEATURES

DEFAULT_CORE = "cortex-a76"
STAND_INS = "cortex-a53", "cortex-a76"  # for cores that QEMU lacks, the plainest first

_lock = threading.Lock()
_running: dict[tuple[str, ...], tuple[ServerProcess, Endpoint]] = {}


def emulator_command(core: str) -> list[str]:
    """The command prefix that runs a dynamically linked aarch64 program as `core` would."""
    qemu = shutil.which("qemu-aarch64")
    if qemu is None or not has_cross_libraries():
        missing = "qemu-aarch64" if qemu is None else f"the libraries in {AARCH64_ROOT}"
        raise Error(f"the emulator cannot find {missing}: install Debian's qemu-user and libstdc++6-arm64-cross")
    return [qemu, "-cpu", _nearest_model(qemu, core), "-L", str(AARCH64_ROOT)]


def emulated_server(name: str, core: str) -> tuple[ServerProcess, Endpoint]:
    """The server for `core`, which starts on first use and stays until this process ends."""
    qemu = tuple(emulator_command(core))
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
def _nearest_model(qemu: str, core: str) -> str:
    if core == "aarch64":
        return STAND_INS[0]
    if core not in map(str, codegen.llvm_get_cpu_archlist(_target("generic"))):
        raise mismatch("emulator core", "aarch64 or an LLVM core name such as cortex-a53 or cortex-a76", repr(core))
    if core in subprocess.run([qemu, "-cpu", "help"], capture_output=True, text=True).stdout.split():
        return core
    return next((model for model in STAND_INS if _features(core) <= _features(model)), "max")


def _features(core: str) -> set[str]:
    return set(map(str, codegen.llvm_get_cpu_features(_target(core)))) & {*AARCH64_FEATURES, "sve"}


def _target(core: str) -> tvm.target.Target:
    return tvm.target.Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": core})
