"""The `tvm-rnn` command. Results go to stdout, and progress and errors to stderr."""

import json
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from tvm_rnn.cli.parser import make_parser
from tvm_rnn.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    started = time.monotonic()
    options = vars(make_parser().parse_args(argv))
    module, function = options.pop("handler").split(".")
    as_json = options.pop("json", False)
    if "seconds" in options:
        options["started"] = started
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"tvm-rnn: warning: {message}", file=sys.stderr)
            _import_ffi_without_torch()
            report = getattr(import_module(f"{__name__}.{module}"), function)(**options)
    except Error as error:
        print(f"tvm-rnn: error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("tvm-rnn: error: out of memory", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("tvm-rnn: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    with suppress(BrokenPipeError):
        print(
            *([json.dumps(report.data, indent=2)] if as_json else report.lines),
            sep="\n",
            end="\n" * bool(as_json or report.lines),
            flush=True,
        )
    if report.failure:
        print(f"tvm-rnn: error: {report.failure}", file=sys.stderr)
    return int(bool(report.failure))


def _import_ffi_without_torch() -> None:
    """tvm_ffi imports PyTorch wherever that is installed, which takes seconds that no command needs."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import_module("tvm_ffi")
        finally:
            del sys.modules["torch"]
