"""Makes a microcontroller's archive: one object that needs no other, and a manifest that says what it costs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_rnn.compiler.linking.bare import constants, listing, sizing, stack
from tvm_rnn.compiler.linking.header import CInterface
from tvm_rnn.runtime import elf, library
from tvm_rnn.target import toolchain
from tvm_rnn.target.description import Target

# No linker has a reason to take this member, and one that is told to finds nothing to put in flash.
_MANIFEST = '.section .tvm_rnn,"",%progbits\nmanifest: .incbin "manifest.bin"\n'
_KEYS = {
    "WORKSPACE_SIZE": "workspace",
    "STATE_SIZE": "state",
    "WEIGHTS_SIZE": "packed",
    "PACK_WORKSPACE_SIZE": "pack_workspace",
}


def weights_section(prefix: str) -> str:
    return f".rodata.tvm_rnn_weights.{prefix}"


def definitions(prefix: str) -> str:
    """For entry.c. ffi.c's functions get the model's prefix, so that two archives link together."""
    names = re.findall(r"__tvm_ffi_(\w+)", Path(__file__).parent.with_name("ffi.c").read_text("utf-8"))
    renamed = "".join(f"#define __tvm_ffi_{name} tvm_rnn_{prefix}_ffi_{name}\n" for name in dict.fromkeys(names))
    return f'{renamed}#define WEIGHTS_SECTION "{weights_section(prefix)}"\n'


def archive(
    folder: Path, kernels: Sequence[str], target: Target, interface: CInterface, manifest: dict[str, Any]
) -> tuple[bytes, str]:
    """The archive and its header, from a `folder` that holds entry.c, all that it includes, and the `kernels`."""
    for name in "helpers.c", "sizing.c":
        (folder / name).write_bytes(Path(__file__).with_name(name).read_bytes())
    # -O2 folds the sizes of a fixed model, which leaves less code than -Os. It would only unroll the short copies.
    glue = toolchain.bare_assembly(folder / "entry.c", target.core, "-O2")
    helpers = toolchain.bare_assembly(folder / "helpers.c", target.core, "-Os")
    known = listing.pieces(toolchain.bare_helpers().read_text("utf-8"), "zig")
    for number, text in enumerate([helpers, *((folder / name).read_text("utf-8") for name in kernels), glue]):
        known |= listing.pieces(text, str(number))
    prefix, section = interface.name, weights_section(interface.name)
    public = re.findall(r"^EXPORT [^(]*\b(\w+)\(", interface.forwarders(), re.MULTILINE)
    exported = [*public, *(name for name in known if name.startswith(f"tvm_rnn_{prefix}_ffi_"))]
    # It has no .note.GNU-stack. GCC's objects have none, and GNU ld warns of an executable stack if only some do.
    code = [*listing.processor(glue), *listing.joined(listing.reached(known, exported).values(), exported, section)]
    (folder / "model.s").write_text("\n".join([*code, ""]), "utf-8")
    model = toolchain.assembled(folder / "model.s", target.core)

    functions = sizing.functions(toolchain.unrolled_ir(folder / "sizing.c"))
    sizes, depth = constants.smallest(functions, manifest), stack.deepest(listing.reached(known, public), public)
    memory = _flash(model, public, section) | {"stack": depth} | {_KEYS[name]: n for name, n in sizes.bytes.items()}
    if "workspace" in memory and "state" in memory:
        memory |= {"ram": memory["workspace"] + memory["state"] + depth, "dims": sizes.dims}
    (folder / "manifest.bin").write_bytes(library.seal(b"", manifest | {"prefix": prefix, "memory": memory}))
    (folder / "manifest.s").write_text("\n".join([*listing.processor(glue), _MANIFEST]), "utf-8")
    members = model, toolchain.assembled(folder / "manifest.s", target.core)
    header = interface.header(constants.declarations(interface, functions, sizes, depth))
    return toolchain.archive_of(members, target.platform.triple).read_bytes(), header


def _flash(model: Path, public: Sequence[str], section: str) -> dict[str, Any]:
    """What a linker keeps for an app that calls every function. This fails if a symbol is undefined."""
    script = f"SECTIONS {{ weights : {{ *({section}) }} code : {{ *(.text.*) *(.rodata.*) }} }}"
    model.with_suffix(".ld").write_text(script, "utf-8")
    roots = (f"--undefined={name}" for name in public)
    linking = "--gc-sections", f"--entry={public[0]}", *roots, "-T", model.with_suffix(".ld").name
    toolchain.zig("ld.lld", *linking, model.name, "-o", "kept", folder=model.parent)
    loaded = elf.sections(model.with_name("kept").read_bytes()).loaded
    found = {name.decode(): place.stop - place.start for name, place in loaded.items()}
    return {"flash": sum(found.values()), "code": found["code"], "weights": found.get("weights", 0)}
