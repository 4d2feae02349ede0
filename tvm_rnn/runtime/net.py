"""A loaded library."""

import io
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from tvm_rnn.errors import Error, mismatch
from tvm_rnn.runtime import chunks, elf, library, weights
from tvm_rnn.runtime.call import Call, Calls, CountedCall, Loaded, out_of_memory
from tvm_rnn.runtime.inputs import checked_inputs
from tvm_rnn.runtime.older import OlderCall
from tvm_rnn.runtime.session import Session
from tvm_rnn.runtime.stream import Stream
from tvm_rnn.support import files
from tvm_rnn.support.forking import at_fork


class _Shared:
    """Releases the device once every net that shares a library has let go of it."""

    def __init__(self, release: Callable[[], None]) -> None:
        self._releases = [release]  # a list needs no lock, which the garbage collector could find taken

    def again(self) -> "_Shared":
        self._releases.append(lambda: None)
        return self

    def __call__(self) -> None:
        self._releases.pop()()


class Net:
    """Made by `tvm_rnn.load`. Threads may share it, and take turns; their streams run side by side."""

    def __init__(self, loaded: Loaded, release: Callable[[], None]) -> None:
        self._loaded: Loaded | None = loaded
        self._calls, self._lock = Calls(loaded), threading.Lock()
        self._latest: Call | None = None
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._shared = release if isinstance(release, _Shared) else _Shared(release)
        self._release = weakref.finalize(self, self._shared)
        self._ending = "the net is closed"
        self._owes = loaded.manifest["stream"].get("owes")  # None, unless the library can flush
        self._whole: Stream | None = None
        _nets.add(self)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Runs the model once. The arrays that it returns, by output name, are the caller's to keep."""
        with self._lock:
            try:
                call = self._latest
                if call is None or not call.feed(inputs):
                    arrays = checked_inputs(self._open().manifest["inputs"], inputs)
                    if self._owes or (self._owes is not None and chunks.is_several(self._open().manifest, arrays)):
                        return self._run_whole(arrays)
                    call = self._prepare(arrays)
                return call.run()
            except MemoryError as error:
                raise out_of_memory(error) from None

    def stream(self, carry: Mapping[str, str] | None = None) -> Stream:
        """Carries the library's state, or else just the outputs in `carry` to the inputs that they map to."""
        stream = Stream(self._open(), self, carry)
        self._streams.add(stream)
        return stream

    def with_parameters(self, values: Any) -> "Net":
        """A new net that shares the code, with these weights, in the order of `model.parameters()`."""
        with self._lock:
            try:
                return Net(self._open()._replace(weights=weights.packed(self._open(), values)), self._shared.again())
            except MemoryError as error:
                raise out_of_memory(error) from None

    def close(self) -> None:
        with self._lock:
            for stream in self._streams:
                stream._close(self._ending)
            if self._loaded:
                self._loaded = self._latest = None
                del self._calls
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Loaded:
        if self._loaded is None:
            raise Error(self._ending)
        return self._loaded

    def _run_whole(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        loaded = self._open()
        if self._whole is None:
            self._whole = Stream(loaded, loaded)
            self._streams.add(self._whole)
        self._whole.reset()
        return chunks.whole_result(self._whole, loaded.manifest, arrays)

    def _prepare(self, arrays: dict[str, np.ndarray]) -> Call:
        self._latest = None  # lets go of its workspace first
        call = self._latest = self._calls.get(arrays)
        call.feed(arrays)
        return call

    def _after_fork(self) -> None:
        """Only the thread that forked lives on in the child. Any other may have been half-way through a call."""
        self._lock = threading.Lock()
        if self._loaded is None:
            return
        session = self._loaded.session
        if session.shares_memory:
            self._calls, self._latest = Calls(self._loaded), None
            for stream in self._streams:
                stream._after_fork()
        else:
            _inherited[session.name] = session
            self._ending = _belongs_to_parent(session.name)
            self._release.detach()
            self.close()


_nets: weakref.WeakSet[Net] = weakref.WeakSet()
_inherited: dict[str, Session] = {}  # kept, because freeing their tensors would write to the parent's connection


def _after_fork() -> None:
    for net in _nets:
        net._after_fork()


at_fork(after_in_child=_after_fork)


def _belongs_to_parent(device: str) -> str:
    return f"the session with {device} belongs to the process that forked this one: spawn the process instead"


def check_not_inherited(device: str) -> None:
    if device in _inherited:
        raise Error(_belongs_to_parent(device))


class _Copy(io.FileIO):
    """A failure to write it must not pass for a failure to read the original."""

    def write(self, data: Any) -> int:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            raise files.scratch_error(error) from error
        return len(data)


def open_library(path: Path, connect: Callable[[], Session]) -> Loaded:
    """Loads a private copy, so that rebuilding the file affects neither this net nor the next `load`."""
    with files.scratch_folder() as folder:
        with _Copy(copy := folder / "library.so", "w") as file:
            manifest, digest, version, is_archive = library.read(path, copy_to=file)
        if is_archive and manifest["target"]["os"] != "none":
            raise Error(f"{path} is an archive, which only a linker can use: build a .so to run or verify the model")
        if manifest["target"]["os"] == "android":
            copy.write_bytes(elf.without_needed(copy.read_bytes()))
        session = connect()
        try:
            _check_cpu(path, manifest, session)
            module = session.load(copy, digest, manifest["threads"])
            is_counted = manifest["stream"].get("counted") or any("counted" in spec for spec in manifest["outputs"])
            call_type = OlderCall if version < 3 else CountedCall if is_counted else Call
            return Loaded(session, module, manifest, call_type)
        except BaseException:
            session.close()
            raise


def _check_cpu(path: Path, manifest: Mapping[str, Any], session: Session) -> None:
    target = manifest["target"]
    if target["architecture"] != session.cpu.architecture:
        emulated = {"armv7": "cortex-a7", "cortex-m": target["core"]}.get(target["architecture"])
        found = target["architecture"] + (f", which runs on emulator:{emulated}" if emulated else "")
        raise mismatch(f"the architecture of {path} on the device {session.name}", session.cpu.architecture, found)
    if missing := library.unmet(manifest, session.cpu.features):
        needs = f"is built for {target['core']} and needs {', '.join(missing)}"
        remedy = f": use emulator:{target['core']}" * (target["os"] == "none")
        raise Error(f"{path} {needs}, which the device {session.name} lacks{remedy}")
