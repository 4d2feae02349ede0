"""Joins a model's kernels, entry points and constants into a shared library or an archive."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_rnn.compiler import memory
from tvm_rnn.compiler.kernels import Scheduled
from tvm_rnn.compiler.linking import c_text, tracks, weights
from tvm_rnn.compiler.linking.assembly import assembly
from tvm_rnn.compiler.linking.bare import archive as bare
from tvm_rnn.compiler.linking.entry import Entry
from tvm_rnn.compiler.linking.header import CInterface
from tvm_rnn.compiler.linking.interface import Interface
from tvm_rnn.compiler.options import Options
from tvm_rnn.compiler.packing import packing_of
from tvm_rnn.compiler.program import Buffer
from tvm_rnn.runtime import library
from tvm_rnn.support import files, limits
from tvm_rnn.target import toolchain
from tvm_rnn.target.description import Target

_GLUE = "entry.c", "processor.c", "stream.c", "counting.c", "weights.c", "ffi.c", "copying.c"


def is_archive(name: str) -> bool:
    return Path(name).suffix.lower() == ".a"


def link(
    name: str, interface: Interface, variants: Sequence[Scheduled], manifest: dict[str, Any], options: Options
) -> tuple[bytes, str]:
    """The bytes of a library with the file name `name`, and the text of its header."""
    optional = [index for index, spec in enumerate(manifest["inputs"]) if spec["optional"] or spec["state"]]
    invocations = [variant.invocations for variant in variants]
    placement = memory.plan(interface.program, invocations, optional, options.target.machine.is_small)
    if options.target.platform.triple.startswith(("armv7", "thumb")):
        _check_addressable(placement)
    pool = interface.program.graph.pool
    if packing := pool and packing_of(pool, placement, options):
        manifest = manifest | {"parameters": manifest["parameters"] | {"refusals": packing.messages}}
    c_interface, target = CInterface(Path(name).stem, manifest), options.target
    # An archive's kernels are visible to the linker, beside other models'.
    cores = c_text.identifiers(variant.target.core for variant in variants)
    by_prefix = {f"tvm_rnn_{c_interface.name}_{core}_": variant for core, variant in zip(cores, variants, strict=True)}
    entry, header = Entry(interface, by_prefix, placement), c_interface.header()
    packer = f"tvm_rnn_{c_interface.name}_pack_"
    compiled = by_prefix | ({packer: packing.kernels} if packing else {})
    code = (text for prefix, each in compiled.items() for text in assembly(each.functions, each.target, prefix))
    kernels = {f"kernels{number}.s": text for number, text in enumerate(code)}
    counts = entry.counts(options.threads, is_archive(name)) + f"#define IS_BARE {int(target.is_bare)}\n"
    counts += bare.definitions(c_interface.name) if target.is_bare else ""
    texts = kernels | {"counts.inc": counts, "model.h": header}
    texts |= {
        "model.inc": entry.source(),
        "forwarders.inc": c_interface.forwarders(),
        "stream.inc": tracks.source(interface),
    }
    if packing:
        texts["packing.inc"] = weights.source(packing, packer, placement.swapped_size, "".join(texts.values()))
    contents = {file: text.encode() for file, text in texts.items()}
    contents |= {file: Path(__file__).with_name(file).read_bytes() for file in _GLUE}
    # clang refuses a file that starts like a byte-order mark, so the constants follow a byte that entry.c skips.
    contents |= {"constants.bin": b"-" + placement.data + b"\0", "manifest.bin": library.seal(b"", manifest)}
    contents["weights.bin"] = b"".join([b"-", *(x.pool.own(x).tobytes() for x in placement.swapped.values()), b"\0"])
    with files.scratch_folder() as folder:
        for file, data in contents.items():
            (folder / file).write_bytes(data)
        if target.is_bare:
            return bare.archive(folder, list(kernels), target, c_interface, manifest)
        if is_archive(name):
            return toolchain.archive(folder / "entry.c", target.platform.triple, list(kernels)).read_bytes(), header
        shared = _shared_library(folder, list(kernels), target, name, c_interface.name)
    return library.seal(library.with_loaded_digest(shared), manifest), header


def _check_addressable(placement: memory.Placement) -> None:
    """A call checks the sizes that are free. No call could pass if a fixed one is too large."""
    tensors = (item.bytes for item in placement.places if isinstance(item, Buffer) and isinstance(item.bytes, int))
    workspace = placement.workspace.size, *placement.workspace.offsets.values()
    largest = max(*tensors, *(offset.bytes for offset in workspace), 0)
    limits.check("the bytes of a tensor or of the workspace, on a 32-bit processor", largest, 2**31 - 256)


def _shared_library(folder: Path, kernels: list[str], target: Target, name: str, prefix: str) -> bytes:
    triple, page_size, _, libc, helpers = target.platform
    # TVM's runtime fills in the pointer to its thread pool by name.
    (folder / "exports").write_text(
        f"{{ global: {prefix}_*; __tvm_ffi_*; __TVMBackendParallel*; local: *; }};", "utf-8"
    )
    flags = ["--version-script=exports", f"--soname={name}", "-Bsymbolic", "-z", f"max-page-size={page_size}"]
    flags += [str(toolchain.helpers(helpers))] if helpers else []
    copying = ["copying.c"] * (target.os == "android" and not helpers)  # the helpers have those functions too
    return toolchain.link_freestanding(folder / "entry.c", triple, kernels + copying, flags, libc).read_bytes()
