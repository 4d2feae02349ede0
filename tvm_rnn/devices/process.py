"""A child process that talks in lines, and ends when its stdin closes, as it does if this process is killed."""

import atexit
import re
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

from tvm_rnn.devices.sockets import LOOPBACK, Endpoint, readable
from tvm_rnn.errors import Error, decoded

PREFIX = b"tvm-rnn "  # tells our lines from whatever a login script prints
START_SECONDS = 60  # long enough to type a password
STOP_SECONDS = 3
_UNPLUGGED = re.compile(rb".*warning: nic \S+ has no peer")  # QEMU says so whenever a board starts with no network


class ServerProcess:
    """Our RPC server, or the ssh or adb that runs it on a board."""

    def __init__(self, name: str, command: Sequence[str], interactive: bool = False) -> None:
        """An `interactive` process may prompt at the terminal. Any other is out of Ctrl-C's reach."""
        self._name = name
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=pipe, stdout=pipe, stderr=self._errors, start_new_session=not interactive
            )
        except OSError as error:
            self._errors.close()
            raise Error(f"{name}: cannot run {command[0]}: {error.strerror}") from error
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        atexit.register(self.stop)

    def start_serving(self) -> Endpoint:
        """Gives the server a secret key, which keeps the machine's other users and apps out."""
        key = f"tvm-rnn:{secrets.token_hex(16)}"
        self.send(key)
        return Endpoint(LOOPBACK, int(self.receive()), key)

    def send(self, line: str) -> None:
        with suppress(BrokenPipeError):  # `receive` says why
            self._stdin.write(f"{line}\n".encode())

    def receive(self) -> str:
        deadline = time.monotonic() + START_SECONDS
        line = b""
        while not (line.endswith(b"\n") and PREFIX in line):
            line += self._read(1, START_SECONDS, deadline)
        return decoded(f"{self._name}: its answer", line.rpartition(PREFIX)[2]).strip()

    def exchange(self, request: bytes, size: int, seconds: float) -> bytes:
        """For a process that talks in bytes. An exchange that is cut short ends it, as it is then out of step."""
        if self._stdin.closed:
            raise Error(f"{self._name}: the session has ended")
        try:
            rest, answer = memoryview(request), bytearray()
            with suppress(BrokenPipeError):  # reading says why
                while rest:
                    rest = rest[self._stdin.write(rest) :]
            while len(answer) < size:
                answer += self._read(size - len(answer), seconds, time.monotonic() + seconds)
            return bytes(answer)
        except BaseException:
            self._process.kill()  # as it may be too busy to see its stdin close
            self.stop()
            raise

    def _read(self, most: int, seconds: float, deadline: float) -> bytes:
        if not readable(self._stdout.fileno(), seconds=deadline - time.monotonic()):
            raise Error(f"{self._name}: no answer in {seconds:g} s")
        if not (data := self._stdout.read(min(most, 1 << 16))):
            raise Error(f"{self._name}: {self._complaint()}")
        return data

    def is_running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stdin.close()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._stdout.close()
        self._errors.close()

    def _complaint(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        self._errors.seek(0)
        words = complaint(_UNPLUGGED.sub(b"", self._errors.read(1 << 16)))
        if not words and (status := self._process.returncode or 0) < 0:
            return f"its process was ended by a signal: {signal.strsignal(-status)}"
        return words or "the RPC server ended before it was ready"


def complaint(output: bytes) -> str:
    """A failed program's words in one line. Both ends are kept: adb gives its reason first, and ssh last."""
    lines = [line.strip() for line in output.decode(errors="backslashreplace").splitlines()]
    lines = [line for line in lines if any(map(str.isalpha, line)) and not line.startswith("* daemon")]
    return " ".join(lines if len(lines) <= 5 else [*lines[:2], "...", *lines[-2:]])
