"""The TCP side of an RPC session: dialling, relaying, and getting hold of the socket under TVM's client."""

import os
import select
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from tvm import rpc

LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 8


class Endpoint(NamedTuple):
    """Where an RPC server listens, and the key that it expects."""

    host: str
    port: int
    key: str


def dial(host: str, port: int, seconds: float = CONNECT_SECONDS) -> socket.socket:
    return keep_lively(socket.create_connection((host, port), seconds))


def keep_lively(connection: socket.socket) -> socket.socket:
    """Sends small messages at once, and notices within 15 s a peer that has lost power."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 5}
    options[socket.TCP_USER_TIMEOUT] = 15_000  # keep-alive rests while data waits to be acknowledged
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def readable(*descriptors: int, seconds: float = 0) -> list[int]:
    """Those that have data or have been closed, waiting up to `seconds` for the first."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(max(seconds, 0) * 1000)]


def relay(one: socket.socket, other: socket.socket, finished: Callable[[], bool], period: float) -> None:
    """Copies bytes both ways until either side hangs up, or `finished`, asked every `period` seconds, says so."""
    routes = {one.fileno(): (one, other), other.fileno(): (other, one)}
    while not finished():
        for descriptor in readable(*routes, seconds=period):
            source, sink = routes[descriptor]
            if not (data := source.recv(1 << 18)):
                return
            sink.sendall(data)


def start_client(connection: socket.socket, key: str) -> rpc.RPCSession:
    """Starts TVM's client on `connection`, so that shutting the socket down ends any request.

    TVM's client opens a socket of its own and never times out. So it is given a loopback port to dial, its
    handshake is relayed under a deadline, and then `connection` takes the place of its socket.
    """
    deadline = time.monotonic() + CONNECT_SECONDS
    with ThreadPoolExecutor(1) as thread, socket.create_server((LOOPBACK, 0)) as listener:
        listener.settimeout(CONNECT_SECONDS)
        client = thread.submit(rpc.connect, LOOPBACK, listener.getsockname()[1], key)
        near_end, client_address = listener.accept()
        with keep_lively(near_end):
            relay(near_end, connection, lambda: client.done() or time.monotonic() > deadline, period=0.002)
            if not client.done() or client.exception():
                silent = time.monotonic() > deadline
                raise ConnectionError(f"no answer in {CONNECT_SECONDS} s" if silent else "it refused the session")
            connection.setblocking(True)
            os.dup2(connection.fileno(), _descriptor(client_address, listener.getsockname()), inheritable=False)
            return client.result()


def _descriptor(address: object, peer: object) -> int:
    """The descriptor of this process's socket from `address` to `peer`."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # not a socket, or closed since
            # Saying that it is non-blocking stops Python from applying a default timeout to another's socket.
            candidate = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
            try:
                if (candidate.getsockname(), candidate.getpeername()) == (address, peer):
                    return descriptor
            finally:
                candidate.detach()
    raise ConnectionError("another program took the place of TVM's client")
