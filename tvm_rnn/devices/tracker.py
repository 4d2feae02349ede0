"""A client of TVM's stock tracker. TVM's own waits for ever on a silent tracker or an unknown key."""

import struct
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from tvm.rpc import base
from tvm.rpc.base import TrackerCode

from tvm_rnn.devices.address import Address, parse_tracker
from tvm_rnn.devices.link import Link
from tvm_rnn.devices.sockets import CONNECT_SECONDS, Endpoint, dial, readable
from tvm_rnn.errors import Error, mismatch

BUSY_SECONDS = 10
MAGIC = struct.pack("<i", base.RPC_TRACKER_MAGIC)


class Tracker:
    """One connection. The tracker forgets the boards that were offered through it when it closes."""

    def __init__(self, host: str, port: int) -> None:
        self.name = f"tracker {host}:{port}"
        with self._failures():
            self._socket = dial(host, port)
            try:
                self._socket.sendall(MAGIC)
                if base.recvall(self._socket, len(MAGIC)) != MAGIC:
                    raise mismatch(self.name, "a TVM RPC tracker", "another kind of server")
            except BaseException:
                self._socket.close()
                raise

    def close(self) -> None:
        self._socket.close()

    def boards(self) -> dict[str, dict[str, int]]:
        _, summary = self._ask(TrackerCode.SUMMARY)
        totals = Counter(server["key"].removeprefix("server:") for server in summary["server_info"])
        free = Counter({key: queue["free"] for key, queue in summary["queue_info"].items()})
        # A server that has renewed its offer can be in the queue twice.
        return {key: {"free": min(free[key], n), "busy": max(n - free[key], 0)} for key, n in sorted(totals.items())}

    def count(self, key: str) -> int:
        """How many boards have the key, free or busy; at least one."""
        boards = self.boards()
        if key not in boards:
            raise mismatch(self.name, f"a board with key {key}", f"keys {', '.join(boards)}" if boards else "no boards")
        return sum(boards[key].values())

    def request(self, key: str, seconds: float) -> Endpoint | None:
        """Takes a board, if one comes free in time."""
        with self._failures():
            base.sendjson(self._socket, [TrackerCode.REQUEST, key, "", 1])
            if not readable(self._socket.fileno(), seconds=seconds):
                return None
            return Endpoint(*base.recvjson(self._socket)[1])

    def register(self, key: str, host: str | None, port: int) -> None:
        """Lists a board. With no `host`, clients are sent to the address that this connection comes from."""
        self._ask(TrackerCode.UPDATE_INFO, {"key": f"server:{key}", "addr": [host, port]})

    def offer(self, key: str, host: str | None, port: int, ticket: str) -> None:
        """Marks the board free, for one client, who will present `ticket`."""
        self._ask(TrackerCode.PUT, key, [port, ticket], host)

    def is_unclaimed(self, ticket: str) -> bool:
        return ticket in self._ask(TrackerCode.GET_PENDING_MATCHKEYS)

    def _ask(self, *message: object) -> Any:
        with self._failures():
            base.sendjson(self._socket, message)
            return base.recvjson(self._socket)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise Error(f"{self.name}: no answer in {CONNECT_SECONDS} s") from None
        except (OSError, ValueError) as error:
            raise Error(f"{self.name}: cannot be reached: {getattr(error, 'strerror', None) or error}") from None


def list_boards(tracker: str) -> dict[str, dict[str, int]]:
    """How many boards are free and busy under each key of the tracker at HOST:PORT."""
    address = parse_tracker(tracker)
    with closing(Tracker(address.host, address.port)) as connection:
        return connection.boards()


def count_boards(address: Address) -> int:
    with closing(Tracker(address.host, address.port)) as tracker:
        return tracker.count(address.name)


def link_through_tracker(address: Address) -> Link:
    """A session with one of the boards under a key, passing over any that the tracker has not yet found dead."""
    deadline = time.monotonic() + BUSY_SECONDS
    failure = None
    with closing(Tracker(address.host, address.port)) as tracker:
        count = tracker.count(address.name)
        while (left := deadline - time.monotonic()) > 0 and (endpoint := tracker.request(address.name, left)):
            try:
                return Link(address.text, endpoint)
            except Error as error:
                failure = error
    raise failure or mismatch(address.text, f"a free board within {BUSY_SECONDS} s", f"{count} busy")
