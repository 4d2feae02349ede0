"""A loaded library."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from tvm_rnn.errors import Error, mismatch
from tvm_rnn.runtime import library
from tvm_rnn.runtime.call import Call, Calls, Loaded
from tvm_rnn.runtime.inputs import checked_inputs
from tvm_rnn.runtime.session import Session
from tvm_rnn.runtime.stream import CarryingStream, LayerStream, Stream


class Net:
    """Made by `tvm_rnn.load`. Threads may share it, and take turns; their streams run side by side."""

    def __init__(self, loaded: Loaded, release: Callable[[], None]) -> None:
        self._loaded: Loaded | None = loaded
        self._calls, self._lock = Calls(loaded), threading.Lock()
        self._latest: Call | None = None
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._release = weakref.finalize(self, release)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Runs the model once. The arrays that it returns, by output name, are the caller's to keep."""
        with self._lock:
            call = self._latest
            if call is None or not call.feed(inputs):
                call = self._prepare(inputs)
            return call.run()

    def stream(self, carry: Mapping[str, str] | None = None) -> Stream:
        """Carries every recurrent layer's state, or else just the outputs in `carry` to the inputs that they map to."""
        stream = LayerStream(self._open(), self) if carry is None else CarryingStream(self._open(), self, carry)
        self._streams.add(stream)
        return stream

    def close(self) -> None:
        with self._lock:
            for stream in self._streams:
                stream._close()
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
            raise Error("the net is closed")
        return self._loaded

    def _prepare(self, inputs: Any) -> Call:
        arrays = checked_inputs(self._open().manifest["inputs"], inputs)
        self._latest = None  # lets go of its workspace first
        call = self._latest = self._calls.get(arrays)
        call.feed(arrays)
        return call


def open_library(path: Path, connect: Callable[[], Session]) -> Loaded:
    """Loads a private copy, so that rebuilding the file affects neither this net nor the next `load`."""
    with tempfile.NamedTemporaryFile(prefix="tvm_rnn_", suffix=".so") as copy:
        manifest, digest = library.read(path, copy_to=copy)  # type: ignore[arg-type]
        copy.flush()
        session = connect()
        try:
            _check_cpu(path, manifest["target"], session)
            return Loaded(session, session.load(Path(copy.name), digest, manifest["threads"]), manifest)
        except BaseException:
            session.close()
            raise


def _check_cpu(path: Path, target: Mapping[str, Any], session: Session) -> None:
    if target["architecture"] != session.cpu.architecture:
        raise mismatch(
            f"the architecture of {path} on the device {session.name}", session.cpu.architecture, target["architecture"]
        )
    if missing := sorted(set(target["features"]) - session.cpu.features):
        needs = f"is built for {target['core']} and needs {', '.join(missing)}"
        raise Error(f"{path} {needs}, which the device {session.name} lacks")
