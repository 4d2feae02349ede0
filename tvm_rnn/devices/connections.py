"""From a device string to sessions: shared ones for nets, and private ones for the tuner."""

import atexit
import ctypes
import platform
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tvm_rnn.devices.address import Address, parse_device
from tvm_rnn.devices.attached import attached_server
from tvm_rnn.devices.bundle import server_bundle, server_command
from tvm_rnn.devices.clusters import CLUSTERS
from tvm_rnn.devices.emulator import DEFAULT_CORE, emulated_server, is_32_bit, is_microcontroller, link_to_emulator
from tvm_rnn.devices.link import Link
from tvm_rnn.devices.microcontroller import MicrocontrollerSession
from tvm_rnn.devices.process import ServerProcess
from tvm_rnn.devices.session import RemoteSession
from tvm_rnn.devices.sockets import Endpoint
from tvm_rnn.devices.stub import StubSession
from tvm_rnn.devices.tracker import count_boards, link_through_tracker
from tvm_rnn.errors import Error, mismatch, one_of
from tvm_rnn.support.forking import at_fork

Opener = Callable[[], RemoteSession]

_shared: dict[tuple[str, str | None], RemoteSession] = {}
_locks: defaultdict[tuple[str, str | None], threading.Lock] = defaultdict(threading.Lock)


def connect(device: str, cluster: str | None = None) -> RemoteSession | StubSession | MicrocontrollerSession:
    """This process's session with a device. Each call is matched by one `close`."""
    address, cluster = parse_device(device), _checked(cluster)
    if address.kind == "emulator" and is_microcontroller(address.name):
        if cluster is not None:
            raise Error(f"{device} has one core, so there is no cluster to choose: leave `cluster` out")
        return MicrocontrollerSession(device, address.name)
    if address.kind == "emulator" and is_32_bit(address.name):
        return StubSession(device, address.name)
    key = device, cluster
    with _locks[key]:
        if key in _shared:
            if _shared[key].share():
                return _shared[key]
            _shared.pop(key).end()  # the users of a failed session have no need of its server
        with ExitStack() as cleanup:
            session = cleanup.enter_context(_opener(address, cluster))()
            session.cleanup.push(cleanup.pop_all())
        _shared[key] = session
        return session


@contextmanager
def boards(device: str, cluster: str | None = None) -> Iterator[list[Opener]]:
    """One opener for each of the device's boards. Each call of one gives a new session, for the caller to close.

    Leaving the context ends any that are still open, which releases the threads that wait on them.
    """
    address, cluster = parse_device(device), _checked(cluster)
    count = count_boards(address) if address.kind == "tracker" else 1
    with _opener(address, cluster) as opener, ExitStack() as opened:

        def open_session() -> RemoteSession:
            session = opener()
            opened.callback(session.end)
            return session

        yield [open_session] * count


@contextmanager
def own_server(address: Address) -> Iterator[tuple[ServerProcess, Endpoint]]:
    """Runs our RPC server on a device that is not a tracker."""
    if address.kind == "emulator":
        yield emulated_server(address.text, address.name or DEFAULT_CORE)
    elif address.kind == "local":
        server = ServerProcess(address.text, server_command(server_bundle(platform.machine())))
        try:
            yield server, server.start_serving()
        finally:
            server.stop()
    else:
        with attached_server(address) as attached:
            yield attached


@contextmanager
def _opener(address: Address, cluster: str | None) -> Iterator[Opener]:
    if address.kind == "tracker":
        yield lambda: RemoteSession(link_through_tracker(address), cluster, guarded=True)
    elif address.kind == "emulator":
        core = address.name or DEFAULT_CORE
        yield lambda: RemoteSession(link_to_emulator(address.text, core), cluster)
    else:
        with own_server(address) as (_, endpoint):
            yield lambda: RemoteSession(Link(address.text, endpoint), cluster)


def _checked(cluster: str | None) -> str | None:
    if cluster is not None and cluster not in CLUSTERS:
        raise mismatch("cluster", one_of(CLUSTERS), repr(cluster))
    return cluster


@atexit.register
def _end_shared_sessions() -> None:
    for session in _shared.values():
        session.end()


def _leave_sessions_to_parent() -> None:
    """They must outlive this process's clean-up, as freeing a remote object writes to the parent's connection."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_shared.values())))
    _shared.clear()
    _locks.clear()


at_fork(after_in_child=_leave_sessions_to_parent)
