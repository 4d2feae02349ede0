"""The C compiler and linker of the `ziglang` package, which cross-compile with no system toolchain."""

import shutil
import signal
import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tvm_rnn.errors import Error
from tvm_rnn.support.cache import cached
from tvm_rnn.target.platforms import may_meet_cortex_a53

_MACHINES = {"aarch64": "aarch64linux", "armv7": "armelf_linux_eabi", "x86_64": "elf_x86_64"}  # as lld names them


def package_folder(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise Error(f"the {name} package is not installed")
    return Path(spec.submodule_search_locations[0])


def zig(*arguments: str | Path, folder: Path) -> None:
    """Runs one of zig's tools in `folder`."""
    program = package_folder("ziglang") / "zig"
    command = [shutil.which(program.name, path=program.parent) or program, *arguments]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="backslashreplace")
    if done.returncode:
        raise Error(f"zig {arguments[0]} failed: {done.stderr.strip() or signal.strsignal(abs(done.returncode))}")


def _objects(source: Path, triple: str, others: Sequence[str]) -> list[Path]:
    """Of a C file that uses no C library, and any `others` beside it in C or assembly.

    The file may include tvm/ffi/c_api.h. Every path is relative, so none ends up in the result.
    """
    includes = package_folder("ziglang") / "lib/include", package_folder("tvm_ffi") / "include"
    flags = "-std=c23 -O1 -fPIC -ffreestanding -fbuiltin -nostdinc -fno-stack-protector -fno-ident -Wall -Werror"
    flags += " -mcpu=generic" * ("apple" in triple)  # clang would assume the processors that Apple still sells
    flags += " -mfpu=vfpv3-d16" * triple.startswith("armv7")  # the C runs before it knows that there is NEON
    flags += " -fno-pic -ffunction-sections -fdata-sections" * ("-none-" in triple)
    flags += " -mfpu=fpv4-sp-d16" * triple.startswith("thumbv7em")
    flags += " -mfpu=fpv5-sp-d16" * triple.startswith("thumbv8")
    flags += " -mfix-cortex-a53-835769" * may_meet_cortex_a53(triple)
    compiler = ["clang", f"--target={triple}", *flags.split(), *(f"-isystem{folder}" for folder in includes)]
    zig(*compiler, "-Wno-unused-command-line-argument", "-c", source.name, *others, folder=source.parent)
    return [Path(name).with_suffix(".o") for name in (source.name, *others)]


def link_freestanding(
    source: Path, triple: str, others: Sequence[str] = (), options: Sequence[str] = (), needed: str = ""
) -> Path:
    """A shared library, which names the library `needed` for the loader to find."""
    # Binding at load time keeps the dynamic linker, and its lock, out of the first call.
    linker = ["ld.lld", "-shared", "-z", "now", "-z", "noexecstack", "--gc-sections", "--strip-debug"]
    linker += ["--fix-cortex-a53-843419"] * may_meet_cortex_a53(triple)
    library, folder = source.with_suffix(".so"), source.parent
    if needed:  # the linker takes the name from a library, so an empty one stands in
        (folder / "empty").touch()
        machine = _MACHINES[triple.partition("-")[0]]
        zig("ld.lld", "-shared", "-m", machine, f"--soname={needed}", "empty", "-o", "needed.so", folder=folder)
        linker.append("needed.so")
    zig(*linker, *_objects(source, triple, others), *options, "-o", library.name, folder=folder)
    return library


def cached_library(
    source: Path, triple: str, headers: Sequence[str] = (), prelude: str = "", options: Sequence[str] = ()
) -> Path:
    """One of our own C files as a shared library, compiled on first use. Its `headers` lie beside it."""
    texts = {name: source.with_name(name).read_text("utf-8") for name in headers}
    texts[source.name] = prelude + source.read_text("utf-8")

    def fill(folder: Path) -> None:
        for name, text in texts.items():
            (folder / name).write_text(text, "utf-8")
        link_freestanding(folder / source.name, triple, options=options)

    return cached(source.stem, str((triple, texts, options)), fill) / f"{source.stem}.so"


def compile_program(source: Path, target: str, folder: Path, *linking: str) -> None:
    """One of our own C files as a program for Linux, named after it. It may include TVM FFI's headers."""
    options = f"--target={target}.2.28", "-O1", "-s", f"-isystem{package_folder('tvm_ffi') / 'include'}"
    zig("cc", *options, source, *linking, "-o", source.stem, folder=folder)


def cached_program(source: Path, target: str) -> Path:
    recipe = target + source.read_text("utf-8")
    return cached(source.stem, recipe, lambda folder: compile_program(source, target, folder)) / source.stem


def archive(source: Path, triple: str, others: Sequence[str]) -> Path:
    library, kind = source.with_suffix(".a"), "darwin" if "apple" in triple else "gnu"
    zig("ar", f"--format={kind}", "rcsD", library.name, *_objects(source, triple, others), folder=source.parent)
    return library


def helpers(target: str) -> Path:
    """zig's archive of the functions that LLVM calls where 32-bit ARM has no instruction, as for 64-bit division."""
    options = f"-target {target} -mcpu generic+v7a+vfp3d16 -OReleaseFast -fno-compiler-rt -fPIC -fstrip"
    options += " -ffunction-sections -fdata-sections -femit-bin=helpers.a"

    def fill(folder: Path) -> None:
        zig("build-lib", package_folder("ziglang") / "lib/compiler_rt.zig", *options.split(), folder=folder)

    return cached("helpers", options + version("ziglang"), fill) / "helpers.a"
