"""Boards, phones and the emulator, all reached through TVM's RPC protocol."""

from tvm_rnn.devices.address import parse_device
from tvm_rnn.devices.connections import boards, connect
from tvm_rnn.devices.emulator import emulator_command
from tvm_rnn.devices.serving import serve
from tvm_rnn.devices.session import RemoteSession
from tvm_rnn.devices.tracker import list_boards

__all__ = [
    "RemoteSession",
    "boards",
    "connect",
    "emulator_command",
    "list_boards",
    "parse_device",
    "serve",
]
