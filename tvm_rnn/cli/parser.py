"""The command line's grammar. Options have the names of the functions' arguments."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import tvm_rnn
from tvm_rnn.cli.report import show
from tvm_rnn.support.files import is_model


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        options = vars(parsed)
        if self.get_default("handler"):  # the parser of one command, and not the one that chooses it
            self._take_files_from_lists(options)
            for name in options.keys() & _MAPPINGS:
                options[name] = dict(self._pair(name, word) for word in options[name] or ())
        return parsed, unknown

    def _take_files_from_lists(self, options: dict[str, Any]) -> None:
        """argparse gives a list every word up to the next option, so a file that is missing is in one of the lists."""
        names = [name for name in _FILES if name in options]
        files = [options[name] for name in names if options[name] is not None]
        lists = [words for words in options.values() if isinstance(words, list)]
        while len(files) < len(names):
            spare = [(words, place) for words in lists for place in range(1, len(words))]
            if not spare:
                self.error(f"the following arguments are required: {_ARGUMENTS[names[len(files)]]['metavar']}")
            words, place = max(spare, key=lambda each: _rank_as_file(*each))
            files.append(words.pop(place))
            options.update(zip(names, sorted(files, key=is_model, reverse=True), strict=False))

    def _pair(self, option: str, word: str) -> tuple[str, Any]:
        name, equals, value = word.partition("=") if option == "carry" else word.rpartition("=")
        convert, form = _MAPPINGS[option]
        with suppress(ValueError, RecursionError):
            if equals:
                return name, convert(value)
        return self.error(f"argument --{option}: expected {form}, found {word!r}")

    def _print_message(self, message: str, file: Any = None) -> None:
        if file is sys.stdout:  # argparse would pass over a failed write
            show(message)
        else:
            super()._print_message(message, file)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _rank_as_file(words: list[str], place: int) -> tuple[bool, bool, int]:
    """A model is known by its extension. A library is the last word that is not a NAME=VALUE pair."""
    return is_model(words[place]), "=" not in words[place], place


def _shape(text: str) -> list[int]:
    return list(map(int, text.strip("[]() ").replace("x", " ").replace(",", " ").split()))


def _value(text: str) -> Any:
    first, *others = json.loads(f"[{text.lower()}]")
    return [first, *others] if others else first


_FILES = "model", "library", "file"
# The lists of NAME=VALUE that commands take as dicts: what reads a value, and how a pair is written.
_MAPPINGS: dict[str, tuple[Callable[[str], Any], str]] = {
    "shapes": (_shape, "NAME=SIZE,SIZE,..."),
    "values": (_value, "NAME=NUMBER, NAME=true or NAME=[NUMBER,...]"),
    "stream": (int, "INPUT=AXIS"),
    "carry": (str, "OUTPUT=INPUT"),
}
_MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}
_DEVICES = "local, emulator[:CORE] (such as cortex-a55 or cortex-m55), tracker://HOST:PORT/KEY, ssh://[USER@]HOST or adb://[SERIAL]"
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "model": {"metavar": "MODEL", "help": "an ONNX, TFLite, ncnn, Paddle, PyTorch or amplifier file"},
    "library": {"metavar": "LIB", "help": "a library that `build` wrote"},
    "file": {"metavar": "LIB-or-MODEL"},
    "words": {"metavar": "WORD", "nargs": "*"},
    "-o/--output": {"required": True, "metavar": "PATH", "help": "the file to write"},
    "--output/-o": {"metavar": "LIB", "help": "also builds this library, and verifies it on the device"},
    "--target": {
        **_MANY,
        "help": "host, aarch64, armv7, an Android ABI, an LLVM core name such as cortex-a55 or cortex-m55, or a TVM "
        "target (default: the device's, or host). Several give one library with a variant for each.",
    },
    "--precision": {
        "help": "of the weights: fp32, fp16, int8, or auto as tuned (default: fp32, but int8 weights stay int8)"
    },
    "--keep-fp32": {**_MANY, "metavar": "LAYER", "help": "layers that stay float32, as `inspect` names them"},
    "--size": {"type": float, "default": 1, "help": "from 0 to 1, picks from a slimmable .nam file (default: 1)"},
    "--threads": {"type": int, "default": 1},
    "--shapes": {**_MANY, "metavar": "NAME=SIZE,...", "help": "fixes an input's free dimensions"},
    "--values": {**_MANY, "metavar": "NAME=VALUE", "help": "fixes an input's value"},
    "--outputs": {**_MANY, "metavar": "NAME", "help": "keeps only these outputs"},
    "--os": {"help": "linux, android, macos or ios (default: the target's or the device's, or linux)"},
    "--log": {"metavar": "FOLDER", "help": "of tuning records (default: tuning_logs)"},
    "--device": {"default": "local", "help": _DEVICES},
    "--cluster": {"help": "the cores to use on big.LITTLE: big (default) or little"},
    "--seconds": {"type": float, "default": 120, "help": "the budget for the whole command (default: 120)"},
    "--trials": {"type": int, "help": "stops sooner, after trying this many schedules"},
    "--plot": {"metavar": "IMAGE", "help": "also draws a chart"},
    "--input": {"metavar": "IN.npz", "help": "arrays by input name, or for one input an .npy or a sound file"},
    "--input/--inputs": {"metavar": "IN.npz", "help": "to measure errors and times on"},
    "--tolerance": {"type": float, "help": "the largest absolute error that passes, in any output but a carried state"},
    "--carry": {**_MANY, "metavar": "OUTPUT=INPUT", "help": "a stream feeds each output to an input of its next call"},
    "--stream": {**_MANY, "metavar": "INPUT=AXIS", "help": "makes the stream exact along these time axes"},
    "--any-chunk": {"action": "store_true", "help": "lets the stream's chunks have any length, at a constant delay"},
    "--swappable": {"action": "store_true", "help": "lets the library run other weights of the same architecture"},
    "--runs": {"type": int, "help": "calls to time on real hardware (default: as many as take about a second)"},
    "--layers": {"action": "store_true", "help": "also gives each layer's time and share"},
    "--budget": {"type": float, "metavar": "MS", "help": "fails if the worst call takes more milliseconds"},
    "--tracker": {"required": True, "metavar": "HOST:PORT"},
    "--key": {"required": True},
    "--host": {"default": "127.0.0.1", "help": "where to listen. Whoever reaches it can run code on the device."},
    "--json": {"action": "store_true", "help": "prints the result as JSON"},
}
_COMPILING = "--target --precision --keep-fp32 --threads --shapes --values --stream --any-chunk --carry --log"
# By the module and function that runs it, each command's summary and arguments.
_COMMANDS = {
    "demo.demo": ("Pronounce words with a pretrained GRU on aarch64", "words --device"),
    "building.build": (
        "Compile a model into a library and a C header",
        f"model -o/--output {_COMPILING} --swappable --size --outputs --os --device",
    ),
    "tuning.tune": (
        "Search for faster schedules and precisions on a device, or on a Cortex-M for fewer instructions and bytes",
        f"model --device --seconds --trials {_COMPILING} --outputs --os --tolerance --input/--inputs --output/-o "
        "--cluster --plot --size",
    ),
    "running.run": ("Run a library once", "library --input -o/--output --device"),
    "verifying.verify": (
        "Report a library's error against a reference",
        "model library --input --carry --tolerance --outputs --device --plot --size",
    ),
    "timing.bench": (
        "Time a library or a model on a device, estimate its time on the emulator, or count a Cortex-M's instructions",
        "library --input --shapes --runs --layers --budget --device --cluster --size",
    ),
    "inspecting.inspect": ("Describe a library or a model", f"file {_COMPILING} --swappable --size"),
    "farm.serve": ("Offer this machine, or an attached board, to a tracker", "--tracker --key --device --host"),
    "farm.devices": ("List a tracker's boards", "--tracker"),
}


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tvm-rnn", description=tvm_rnn.__doc__)
    parser.add_argument("--version", action="version", version=f"tvm-rnn {tvm_rnn.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for handler, (summary, arguments) in _COMMANDS.items():
        command = commands.add_parser(handler.split(".")[1], help=summary, description=summary, allow_abbrev=False)
        for argument in (*arguments.split(), "--json"):
            action = command.add_argument(*argument.split("/"), **_ARGUMENTS[argument])
            if argument in _FILES:
                action.required = False  # as a list may hold it
        command.set_defaults(handler=handler, **({"device": None} if handler == "demo.demo" else {}))
    return parser
