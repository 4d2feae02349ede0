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
from tvm_rnn.target.microcontrollers import MICROCONTROLLERS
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


def _compiler(triple: str) -> list[str]:
    """For C that uses no C library. It may include tvm/ffi/c_api.h."""
    includes = package_folder("ziglang") / "lib/include", package_folder("tvm_ffi") / "include"
    flags = "-std=c23 -ffreestanding -fbuiltin -nostdinc -fno-stack-protector -fno-ident -Wall -Werror"
    flags += " -Wno-unused-command-line-argument"
    return ["clang", f"--target={triple}", *flags.split(), *(f"-isystem{folder}" for folder in includes)]


def _objects(source: Path, triple: str, others: Sequence[str]) -> list[Path]:
    """Of a C file, and any `others` beside it in C or assembly. Every path is relative, so none ends up in them."""
    flags = "-O1 -fPIC"
    flags += " -mcpu=generic" * ("apple" in triple)  # clang would assume the processors that Apple still sells
    flags += " -mfpu=vfpv3-d16" * triple.startswith("armv7")  # the C runs before it knows that there is NEON
    flags += " -mfix-cortex-a53-835769" * may_meet_cortex_a53(triple)
    zig(*_compiler(triple), *flags.split(), "-c", source.name, *others, folder=source.parent)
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
    return archive_of([source.parent / name for name in _objects(source, triple, others)], triple)


def archive_of(objects: Sequence[Path], triple: str) -> Path:
    library, kind = objects[0].with_suffix(".a"), "darwin" if "apple" in triple else "gnu"
    zig("ar", f"--format={kind}", "rcsD", library.name, *(path.name for path in objects), folder=library.parent)
    return library


def _bare_compiler(core: str) -> list[str]:
    return [*_compiler(MICROCONTROLLERS[core].triple), f"-mcpu={core}", f"-mfpu={MICROCONTROLLERS[core].fpu}"]


def bare_assembly(source: Path, core: str, level: str) -> str:
    """Of a C file, for a microcontroller, at a `level` such as -O2."""
    flags = f"{level} -fomit-frame-pointer -fno-vectorize -fno-slp-vectorize -fno-addrsig -fno-verbose-asm -S"
    zig(*_bare_compiler(core), *flags.split(), source.name, folder=source.parent)
    return source.with_suffix(".s").read_text("utf-8")


def assembled(source: Path, core: str) -> Path:
    zig(*_bare_compiler(core), "-c", source.name, folder=source.parent)
    return source.with_suffix(".o")


def link_firmware(source: Path, core: str, script: Path, archive: Path) -> Path:
    """A program for a microcontroller, of a C file and an archive alone."""
    zig(*_bare_compiler(core), "-O1", "-c", source.name, folder=source.parent)
    program = source.with_suffix(".elf")
    zig("ld.lld", "--gc-sections", "-T", script, source.with_suffix(".o"), archive, "-o", program, folder=source.parent)
    return program


def unrolled_ir(source: Path) -> str:
    """LLVM's IR of a C file, with every call inlined and every loop of known length unrolled.

    It is for a 64-bit processor, so that no integer changes its width.
    """
    flags = "-O2 -w -fno-vectorize -fno-slp-vectorize -fno-jump-tables -fno-discard-value-names -S -emit-llvm"
    flags += "".join(f" -mllvm -{name}=10000000" for name in ("inline-threshold", "unroll-threshold"))
    zig(*_compiler("aarch64-linux-gnu"), *flags.split(), source.name, folder=source.parent)
    return source.with_suffix(".ll").read_text("utf-8")


def helpers(target: str) -> Path:
    """zig's archive of the functions that LLVM calls where 32-bit ARM has no instruction, as for 64-bit division."""
    return _runtime(f"-target {target} -mcpu generic+v7a+vfp3d16 -fPIC -femit-bin=helpers.a") / "helpers.a"


def bare_helpers() -> Path:
    """The same as assembly, for a Cortex-M4, whose instructions every other microcontroller has."""
    options = "-target thumb-freestanding-eabihf -mcpu cortex_m4+vfp4d16sp -fomit-frame-pointer -fno-unwind-tables"
    return _runtime(f"{options} -fno-emit-bin -femit-asm=helpers.s") / "helpers.s"


def _runtime(options: str) -> Path:
    options += " -OReleaseFast -fno-compiler-rt -fstrip -ffunction-sections -fdata-sections"

    def fill(folder: Path) -> None:
        zig("build-lib", package_folder("ziglang") / "lib/compiler_rt.zig", *options.split(), folder=folder)

    return cached("helpers", options + version("ziglang"), fill)
