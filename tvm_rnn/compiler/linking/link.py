"""Compiles a model's kernels with LLVM, and links them with its entry points and constants."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tvm_rnn import files
from tvm_rnn.compiler import memory
from tvm_rnn.compiler.kernels import Scheduled
from tvm_rnn.compiler.linking.entry import Entry
from tvm_rnn.compiler.linking.header import CInterface
from tvm_rnn.compiler.linking.interface import Interface
from tvm_rnn.compiler.options import Options
from tvm_rnn.runtime import library
from tvm_rnn.schedules.intrinsics import wrappers
from tvm_rnn.schedules.routine import Functions
from tvm_rnn.target import toolchain
from tvm_rnn.target.targets import Target


def machine_code(functions: Functions, target: Target) -> Iterator[tvm.runtime.Module]:
    """TVM lets one function's promise that its pointers never overlap hold for its whole module, so those go apart."""
    llvm, generate = target.llvm, tvm.get_global_func("target.build.llvm")
    for promises in False, True:
        chosen = {
            name: f.with_attr("target", llvm)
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


def link(
    name: str, interface: Interface, scheduled: Scheduled, manifest: dict[str, Any], options: Options
) -> tuple[bytes, str]:
    """The bytes of a library with the file name `name`, and the text of its header."""
    optional = [index for index, spec in enumerate(manifest["inputs"]) if spec["optional"] or spec["state"]]
    placement = memory.plan(interface.program, scheduled.invocations, optional)
    c_interface = CInterface(Path(name).stem, manifest)
    header = c_interface.header()
    source = Entry(interface, scheduled.invocations, placement, options.threads).source() + c_interface.forwarders()
    # TVM's runtime fills in the pointer to its thread pool by name.
    exports = f"{{ global: {c_interface.name}_*; __tvm_ffi_*; __TVMBackendParallel*; local: *; }};"
    target = options.target
    flags = ["--version-script=exports", f"--soname={name}", "-Bsymbolic", "-z", f"max-page-size={target.page_size}"]

    # As text, because LLVM ends the process if it cannot write an object file.
    modules = enumerate(machine_code(scheduled.functions, target))
    others = {f"kernels{n}.s": target.assembler_prelude + module.inspect_source("asm") for n, module in modules}
    others |= {"copying.c": _own_text("copying.c")} if target.os == "android" else {}
    texts = {"entry.c": _own_text("entry.c"), "model.inc": source, "model.h": header, "exports": exports, **others}
    with files.scratch_folder() as folder:
        for file, text in texts.items():
            (folder / file).write_text(text, "utf-8")
        (folder / "constants.bin").write_bytes(placement.data)
        code = toolchain.link_freestanding(folder / "entry.c", target.triple, list(others), flags).read_bytes()
    return library.seal(code, manifest), header


def _own_text(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")
