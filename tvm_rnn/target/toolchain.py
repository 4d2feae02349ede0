"""The C compiler and linker of the `ziglang` package, which cross-compile with no system toolchain."""

import signal
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from tvm_rnn.errors import Error


def package_folder(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise Error(f"the {name} package is not installed")
    return Path(spec.submodule_search_locations[0])


def zig(*arguments: str | Path, folder: Path) -> None:
    """Runs one of zig's tools in `folder`."""
    command = [package_folder("ziglang") / "zig", *arguments]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"zig {arguments[0]} failed: {done.stderr.strip() or signal.strsignal(abs(done.returncode))}")


def link_freestanding(source: Path, triple: str, others: Sequence[str] = (), options: Sequence[str] = ()) -> Path:
    """Compiles a C file that uses no C library, and any `others` beside it in C or assembly, into a shared library.

    The file may include tvm/ffi/c_api.h. Every path is relative, so none ends up in the result.
    """
    includes = package_folder("ziglang") / "lib/include", package_folder("tvm_ffi") / "include"
    flags = "-std=c11 -O1 -fPIC -ffreestanding -fbuiltin -nostdinc -fno-stack-protector -fno-ident -Wall -Werror"
    sources, library = [source.name, *others], source.with_suffix(".so")
    compiler = ["clang", f"--target={triple}", *flags.split(), *(f"-isystem{folder}" for folder in includes)]
    zig(*compiler, "-Wno-unused-command-line-argument", "-c", *sources, folder=source.parent)
    # Binding at load time keeps the dynamic linker, and its lock, out of the first call.
    linker = ["ld.lld", "-shared", "-z", "now", "-z", "noexecstack", "--gc-sections", "--strip-debug", *options]
    zig(*linker, *(Path(name).with_suffix(".o") for name in sources), "-o", library.name, folder=source.parent)
    return library
