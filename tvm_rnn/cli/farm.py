"""`serve` and `devices`."""

from tvm_rnn.cli.report import Report, table
from tvm_rnn.devices import list_boards
from tvm_rnn.devices import serve as serve_boards


def serve(tracker: str, key: str, device: str, host: str) -> Report:
    serve_boards(tracker, key, device, host)
    return Report({}, [])


def devices(tracker: str) -> Report:
    boards = list_boards(tracker)
    return Report(boards, table([("key", "free", "busy"), *((key, n["free"], n["busy"]) for key, n in boards.items())]))
