"""Compiles a model's kernels with LLVM, and links them with its entry points and constants."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tvm_rnn import files
from tvm_rnn.compiler import memory
from tvm_rnn.compiler.kernels import Scheduled
from tvm_rnn.compiler.linking import c_text
from tvm_rnn.compiler.linking.entry import Entry
from tvm_rnn.compiler.linking.header import CInterface
from tvm_rnn.compiler.linking.interface import Interface
from tvm_rnn.compiler.options import Options
from tvm_rnn.runtime import library
from tvm_rnn.schedules.intrinsics import wrappers
from tvm_rnn.schedules.routine import Functions
from tvm_rnn.target import toolchain
from tvm_rnn.target.description import Target

_GLUE = "entry.c", "processor.c", "ffi.c"


def machine_code(functions: Functions, target: Target, prefix: str = "") -> Iterator[tvm.runtime.Module]:
    """TVM lets one function's promise that its pointers never overlap hold for its whole module, so those go apart."""
    llvm, generate = target.llvm, tvm.get_global_func("target.build.llvm")
    for promises in False, True:
        chosen = {
            name: f.with_attr(
                {"target": llvm} | ({"global_symbol": prefix + name.name_hint} if "global_symbol" in f.attrs else {})
            )
            for name, f in functions.by_name.items()
            if promises == ("tirx.noalias" in f.attrs)
        }
        if wrapper := wrappers(chosen.values()):
            name, function = next(iter(chosen.items()))  # a module imports each only once
            chosen[name] = function.with_body(
                tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(wrapper), function.body)
            )
        if chosen:
            yield generate(tirx.transform.LowerIntrin()(tvm.IRModule(chosen)), llvm)


def is_archive(name: str) -> bool:
    return Path(name).suffix.lower() == ".a"


def link(
    name: str, interface: Interface, variants: Sequence[Scheduled], manifest: dict[str, Any], options: Options
) -> tuple[bytes, str]:
    """The bytes of a library with the file name `name`, and the text of its header."""
    optional = [index for index, spec in enumerate(manifest["inputs"]) if spec["optional"] or spec["state"]]
    placement = memory.plan(interface.program, [variant.invocations for variant in variants], optional)
    c_interface, target = CInterface(Path(name).stem, manifest), options.target
    # An archive's kernels are visible to the linker, beside other models'.
    by_prefix = {
        f"tvm_rnn_{c_interface.name}_{c_text.identifiers([v.target.core])[0]}_{n}_": v for n, v in enumerate(variants)
    }
    entry, header = Entry(interface, by_prefix, placement), c_interface.header()
    # As text, because LLVM ends the process if it cannot write an object file.
    kernels = (
        variant.target.assembler_prelude + module.inspect_source("asm")
        for prefix, variant in by_prefix.items()
        for module in machine_code(variant.functions, variant.target, prefix)
    )
    others = {f"kernels{number}.s": text for number, text in enumerate(kernels)}
    if target.os == "android" and not is_archive(name) and not target.platform.helpers:
        others["copying.c"] = _own_text("copying.c")
    texts = {file: _own_text(file) for file in _GLUE} | others
    texts |= {"counts.inc": entry.counts(options.threads, is_archive(name)), "model.h": header}
    texts["model.inc"] = entry.source() + c_interface.forwarders()
    # TVM's runtime fills in the pointer to its thread pool by name.
    texts["exports"] = f"{{ global: {c_interface.name}_*; __tvm_ffi_*; __TVMBackendParallel*; local: *; }};"
    with files.scratch_folder() as folder:
        for file, text in texts.items():
            (folder / file).write_text(text, "utf-8")
        (folder / "constants.bin").write_bytes(placement.data + b"\0")
        (folder / "manifest.bin").write_bytes(library.seal(b"", manifest))
        if is_archive(name):
            return toolchain.archive(folder / "entry.c", target.platform.triple, list(others)).read_bytes(), header
        code = toolchain.link_freestanding(
            folder / "entry.c", target.platform.triple, list(others), _flags(name, target)
        )
        return library.seal(library.with_loaded_digest(code.read_bytes()), manifest), header


def _flags(name: str, target: Target) -> list[str]:
    _, page_size, _, helpers = target.platform
    flags = ["--version-script=exports", f"--soname={name}", "-Bsymbolic", "-z", f"max-page-size={page_size}"]
    return [*flags, str(toolchain.helpers(helpers))] if helpers else flags


def _own_text(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")
