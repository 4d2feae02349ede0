"""The stages of a build, in order."""

import mimetypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike, environ
from os.path import realpath
from pathlib import Path
from typing import Any, NamedTuple

from tvm_rnn.compiler import kernels, records
from tvm_rnn.compiler.linking.interface import Interface
from tvm_rnn.compiler.linking.link import is_archive, link
from tvm_rnn.compiler.options import Options, check_formats, checked_options, choose_targets
from tvm_rnn.compiler.program import Program
from tvm_rnn.compiler.tracing import program_of
from tvm_rnn.errors import Error, mismatch
from tvm_rnn.model.refusals import FreeSizeError
from tvm_rnn.model.source import Model, in_turn
from tvm_rnn.runtime.library import read
from tvm_rnn.schedules.weights.formats import FP32, INT8, PRECISIONS
from tvm_rnn.support import arguments, files
from tvm_rnn.target.description import Target

# Endings that promise other contents than a library's, besides those that `mimetypes` knows.
_OTHER_SUFFIXES = (
    ".cc .cpp .cxx .hpp .inc .ino .s .ll .rs .dylib .lib .framework .aar .apk .jar .hex .uf2 .npy .npz .nb"
)


def build(
    model: Model,
    path: str | PathLike[str],
    target: Any = None,
    *,
    precision: str | None = None,
    threads: int = 1,
    os: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, Any] | None = None,
    stream: Mapping[str, int] | None = None,
    any_chunk: bool = False,
    carry: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
    swappable: bool = False,
    device: str | None = None,
    log: str | PathLike[str] | None = None,
) -> Path:
    """Compiles a model into a library, with a C header of the same stem beside it, and returns the library's path.

    A `path` that ends in `.a` gives a static archive. `target` defaults to that of `device`, or else to `host`, and a
    list gives a variant for each. `os` defaults to the system of either, or else to Linux.
    `precision` defaults to float32, except that a quantised file's int8 weights stay int8, and `auto` is what `tune`
    chose for a `tolerance`. `keep_fp32` names layers that it leaves alone. `values` fixes inputs, which the library
    then does not take. `stream` gives each input's time axis, and makes the library's stream exact. With
    `any_chunk`, its chunks may have any length. `carry` maps outputs to the inputs that they feed. A
    `swappable` library also runs any other weights of the same architecture.
    """
    library = destination(path)
    chosen = choose_targets(target, device, os)
    options = checked_options(
        chosen, precision, threads, shapes, outputs, keep_fp32, values, stream, carry, any_chunk, swappable
    )
    check_suffix(path, options.target)
    with explained(model, options):
        prepared = prepare(model, options, log)
        code, header = link(library.name, *prepared, options)
    files.replace_files({library.with_suffix(".h"): header.encode(), library: code})
    return library


def manifest_of(model: Model, options: Options, log: str | PathLike[str] | None) -> dict[str, Any]:
    """What `build` would record. Only machine code tells what a microcontroller needs, so that is built."""
    with explained(model, options):
        prepared = prepare(model, options, log)
        if not options.target.is_bare:
            return prepared.manifest
        with files.scratch_folder() as folder:
            (path := folder / "model.a").write_bytes(link(path.name, *prepared, options)[0])
            return read(path).manifest


def destination(path: str | PathLike[str]) -> Path:
    """Refuses a path at which a build would overwrite a model, or a header that someone wrote."""
    library = files.as_path("path", path)
    if not library.name or str(path).endswith("/"):
        raise mismatch("path", "a file name such as model.so", repr(str(path)))
    if _names_something_else(library):
        wanted = f"a file name such as {library.stem}.so for a shared library, or {library.stem}.a for an archive"
        raise mismatch("path", wanted, f"{str(path)!r}, and a build writes no {library.suffix} file")
    files.check_replaceable(library, "one of our libraries", (".so",), _is_library)
    header = library.with_suffix(".h")
    with suppress(OSError):
        if (old := Path(realpath(header)).read_bytes()) and b"compiled by tvm_rnn" not in old:
            raise Error(f"{header} was not written by tvm_rnn, so it is left alone: choose another name")
    return library


def check_suffix(path: str | PathLike[str], target: Target) -> None:
    """Refuses a shared library for a system that loads none."""
    if not is_archive(files.as_path("path", path).name) and not target.platform.page_size:
        system = f"{target.core}, which loads no shared library" if target.is_bare else target.os
        raise mismatch(f"the path of a library for {system}", "an archive, such as model.a", repr(str(path)))


def _names_something_else(path: Path) -> bool:
    known = mimetypes.MimeTypes()
    others = {*known.types_map[True], *known.encodings_map, *files.MODEL_SUFFIXES, *_OTHER_SUFFIXES.split()}
    return path.suffix.lower() in others - {".so", ".a"}


def _is_library(path: Path) -> bool:
    """Stripped or not, and of any format."""
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return start.startswith((b"\x7fELF", b"!<arch>")) and (b"__tvm_ffi_plan" in start or b"_workspace_size" in start)


class Prepared(NamedTuple):
    """Everything short of machine code."""

    interface: Interface
    variants: list[kernels.Scheduled]
    manifest: dict[str, Any]


def prepare(model: Model, options: Options, log: str | PathLike[str] | None) -> Prepared:
    folder = records.DEFAULT_FOLDER if log is None else files.as_path("log", log)
    own = records.read(folder)
    program = program_of(model, options, logs := [own, records.read(records.SHIPPED_FOLDER)])
    prepared = schedule(program, with_precisions(model, program, options, folder), logs)
    notes = prepared.manifest["notes"]
    notes += model.notes
    if options.precision == "auto" and len(prepared.variants) > 1:
        notes.append("all variants take the precisions that were chosen on one core: `verify` shows each one's error")
    workloads = [layer["workload"] for variant in prepared.variants for layer in variant.layers]
    if options.precision != "auto" and not any(records.best(own, workload) for workload in workloads):
        # The default folder may be for other things, so it is mentioned only if this model was tuned for this core.
        differences = records.near_miss(own, workloads)
        tuned_here = differences and "core" not in differences and folder.resolve() != records.SHIPPED_FOLDER.resolve()
        if log is not None or tuned_here:
            reasons = "".join(f"; its {key} is {found}, not {wanted}" for key, (found, wanted) in differences.items())
            notes.append(f"the tuning log has no record that matches this model{reasons}")
    return prepared


def with_precisions(model: Model, program: Program, options: Options, folder: Path) -> Options:
    """`auto` is the latest choice in the log."""
    if options.precision != "auto":
        return options
    constant = replace(options, swappable=False)  # as `tune` saw the weights
    key = kernels.precision_key(program_of(model, constant) if options.swappable else program, options)
    choices = [record for record in records.read(folder) if record.workload.get("operator") == key["operator"]]
    hashes, variants = {key["weights"]}, [options.target, *options.fallbacks]
    if any(record.workload.get("weights") not in hashes for record in choices):
        hashes.add(kernels.precision_key(program_of(model, replace(constant, for_old_key=True)), options)["weights"])
    for_model = [record for record in choices if record.workload.get("weights") in hashes]
    for target in variants:
        if not (own := [record for record in for_model if record.workload.get("core") == target.core]):
            continue
        checked = {
            name: arguments.option(f"the precision of {name!r} in {folder}", value, PRECISIONS)
            for name, value in own[-1].choices.items()
        }
        check_formats(variants, checked.values())
        return replace(options, precisions=checked)
    cores = {str(record.workload.get("core")) for record in for_model}
    found = (
        f"one for {', '.join(sorted(cores))}"
        if cores
        else "one for other weights, outputs or shapes"
        if choices
        else "none"
    )
    raise Error(
        f"precision 'auto' needs a choice for this model on {key['core']}, but the log {folder} has {found}: "
        "tune with a `tolerance` and `inputs`"
    )


def schedule(program: Program, options: Options, logs: records.Logs) -> Prepared:
    interface, variants = Interface(program), kernels.schedule(program, options, logs)
    has_int8 = any(layer["workload"]["precision"] == INT8.precision for layer in variants[0].layers)
    own = {
        "target": variants[-1].target.manifest(),
        "variants": [v.target.manifest() | {"schedules": [layer["schedule"] for layer in v.layers]} for v in variants],
        "precision": options.precision or (INT8 if has_int8 else FP32).precision,
        "threads": options.threads,
        "layers": variants[0].layers,
        "notes": list(options.notes),  # what the command reports besides
    }
    return Prepared(interface, variants, interface.manifest() | program.facts | own)


@contextmanager
def explained(model: Model, options: Options) -> Iterator[None]:
    """Takes a turn at TVM, gives its complaints as one message, and adds the `shapes` to pass if those would help."""
    try:
        with in_turn():
            yield
    except FreeSizeError as error:
        raise Error(f"{error}{_shapes_hint(model, options)}") from None
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot compile the model: {error}") from error
    except Exception as error:
        if environ.get("TVM_BACKTRACE") == "1":
            raise
        reason = str(error).strip().partition("\n")[0] or repr(error)
        raise Error(f"cannot compile the model: {reason}") from error


def _shapes_hint(model: Model, options: Options) -> str:
    free = {
        name: [1 if isinstance(dim, str) else dim for dim in shape]
        for name, shape in model.input_shapes().items()
        if name not in {**options.shapes, **options.values} and any(isinstance(dim, str) for dim in shape)
    }
    flags = " ".join(f"--shapes {name}={','.join(map(str, shape))}" for name, shape in free.items())
    hint = f". Fix the free dimensions: pass your sizes as in shapes={free}, or {flags}"
    return hint if free else ""
