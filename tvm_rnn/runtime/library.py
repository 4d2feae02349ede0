"""The format of a built library: a shared object, then its manifest as JSON, then a trailer.

The trailer holds the manifest's length, the format version, a SHA-256 of all that precedes the hash, and a
signature. So a library is checked and described, on any machine, without being mapped. A section holds the same
manifest and trailer, for archives and for libraries that have been stripped.
"""

import hashlib
import json
import os
import struct
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tvm_rnn.errors import Error
from tvm_rnn.runtime import elf

FORMAT = 3
_SIGNATURE = b"TVM_RNN\n"
_SECTION, _ARCHIVE = b".tvm_rnn", b"!<arch>\n"
_SIZES = struct.Struct("<QI")  # the manifest's length, and the format version
_TRAILER = struct.Struct(f"<QI32s{len(_SIGNATURE)}s")

CANNOT_STREAM, WRONG_COUNT = 6, 12
UNSUITED = "the dimensions do not suit the model"
# What a library's functions return, in the order of entry.c. Codes from FIRST_CHECK up are the manifest's checks,
# and its requirements list their own.
STATUS_TEXTS = {
    0: "no error",
    1: "a pointer that is needed is NULL",
    2: UNSUITED,
    3: "a tensor would be too large",
    4: "the workspace is too small",
    5: "the state was not reset for these dimensions",
    CANNOT_STREAM: "the model cannot stream",
    11: "the processor lacks instructions that the library needs",
    WRONG_COUNT: "the number of parameters is wrong",
    13: "the memory for the weights is too small",
    14: "the weights were not packed by this library, or have been moved since",
}
FIRST_CHECK = 16
FIRST_WEIGHTS_REFUSAL = 1 << 20  # the codes of the manifest's reasons to refuse weights start here

_TENSOR = {"name": str, "shape": [int | str], "dtype": str}
_TARGET = {"architecture": str, "core": str, "features": [str], "os": str}
_SCHEMA = {
    "target": _TARGET,
    "variants": [_TARGET | {"schedules": [str]}],
    "precision": str,
    "threads": int,
    "dims": [str],
    "implied": [{"dim": str, "equals": int | str}],
    "inputs": [_TENSOR | {"optional": bool, "state": bool}],
    "outputs": [_TENSOR],
    "states": [_TENSOR],
    "backwards": [str],
    "stages": [str],
    "stream": dict,
    "stream_refusal": str,
    "carry": dict,
    "likely_carry": dict,
    "checks": [{"name": str, "rule": str, "limit": int | str, "expected": str}],
    "requirements": [{"code": int, "message": str}],
    "layers": [{"name": str, "workload": dict, "schedule": str, "choices": dict}],
}
# The entries that format 1 lacks, and what it takes for them.
_SINCE_FORMAT_2: dict[str, Any] = {
    "variants": [],
    "requirements": [],
    "stages": [],
    "stream": {},
    "carry": {},
    "likely_carry": {},
}


class Library(NamedTuple):
    manifest: dict[str, Any]
    digest: str
    format: int
    is_archive: bool = False


def seal(code: bytes, manifest: dict[str, Any]) -> bytes:
    text = json.dumps(manifest).encode()
    body = code + text + _SIZES.pack(len(text), FORMAT)
    return body + hashlib.sha256(body).digest() + _SIGNATURE


def with_loaded_digest(code: bytes) -> bytes:
    """Puts a hash of the loaded sections in the trailer of the manifest's section."""
    end = elf.sections(code).loaded[_SECTION].stop - len(_SIGNATURE)
    return code[: end - 32] + _loaded_digest(code) + code[end:]


def _loaded_digest(code: bytes) -> bytes:
    checksum = hashlib.sha256()
    for name, place in elf.sections(code).loaded.items():
        checksum.update(code[place][: -32 - len(_SIGNATURE) if name == _SECTION else None])
    return checksum.digest()


def read(path: Path, copy_to: BinaryIO | None = None) -> Library:
    """Checks a library. A copy made meanwhile holds exactly the bytes that were checked."""
    try:
        with path.open("rb") as file:
            return _read(file, path, copy_to)
    except OSError as error:
        raise Error(f"cannot read the library {path}: {error.strerror}") from error


def _read(file: BinaryIO, path: Path, copy_to: BinaryIO | None) -> Library:
    size, start = os.fstat(file.fileno()).st_size, file.read(len(_ARCHIVE))
    file.seek(max(size - _TRAILER.size, 0))
    length, version, digest, signature = _TRAILER.unpack(file.read(_TRAILER.size).rjust(_TRAILER.size))
    if signature != _SIGNATURE or start == _ARCHIVE:
        file.seek(0)
        return _read_section(file.read() if start.startswith((elf.MAGIC, _ARCHIVE)) else b"", path, copy_to)
    _check_version(version, path)
    checksum, left = hashlib.sha256(), size - len(digest) - len(signature)
    file.seek(0)
    while piece := file.read(min(left, 1 << 16)):
        checksum.update(piece)
        left -= len(piece)
        if copy_to:
            copy_to.write(piece)
    if checksum.digest() != digest or length > size - _TRAILER.size:
        raise _corrupted(path)
    file.seek(size - _TRAILER.size - length)
    return Library(parse_manifest(file.read(length), path), digest.hex(), version)


def _read_section(code: bytes, path: Path, copy_to: BinaryIO | None) -> Library:
    if is_archive := code.startswith(_ARCHIVE):  # whose objects may be of any format
        record = code[: code.rfind(_SIGNATURE) + len(_SIGNATURE)]
    else:
        loaded, end = elf.sections(code)
        record = code[loaded[_SECTION]] if _SECTION in loaded and end == len(code) else b""
    if not record.endswith(_SIGNATURE) or len(record) < _TRAILER.size:
        found = "one that is truncated, not ours, or stripped and of format 1" if code else "another kind of file"
        raise Error(f"{path}: expected a library built by tvm_rnn, found {found}")
    length, version, digest, _ = _TRAILER.unpack(record[-_TRAILER.size :])
    _check_version(version, path)
    text = record[-_TRAILER.size - length : -_TRAILER.size]
    if digest != (hashlib.sha256(text + _SIZES.pack(length, version)).digest() if is_archive else _loaded_digest(code)):
        raise _corrupted(path)
    if copy_to:
        copy_to.write(code)
    if is_archive:  # whose own hash is the same for any weights
        digest = hashlib.sha256(code).digest()
    return Library(parse_manifest(text, path), digest.hex(), version, is_archive)


def _check_version(version: int, path: Path) -> None:
    if version > FORMAT:
        raise Error(f"{path} is from a newer tvm_rnn: expected library format {FORMAT}, found {version}")


def _corrupted(path: Path) -> Error:
    return Error(f"{path} is corrupted: its contents do not match its checksum")


def parse_manifest(text: bytes, path: Path) -> dict[str, Any]:
    try:
        manifest = _SINCE_FORMAT_2 | json.loads(text)
        if "stream_refusal" not in manifest:
            manifest["stream_refusal"] = _refusal_before_format_3(manifest)
    except (ValueError, TypeError, LookupError, RecursionError):
        manifest = None
    if not _fits(manifest, _SCHEMA):
        raise Error(f"{path} is corrupted: its manifest is not of library format {FORMAT}")
    only = manifest["target"] | {"schedules": [layer["schedule"] for layer in manifest["layers"]]}
    return manifest | {"variants": manifest["variants"] or [only]}


def _refusal_before_format_3(manifest: Mapping[str, Any]) -> str:
    remedy = "Build it again with its time axis in stream={input: axis}, or with `carry` if it passes its own state"
    if manifest["backwards"]:
        return f"cannot stream: the layer {manifest['backwards'][0]} runs backwards in time. {remedy}"
    if manifest.get("stream_warning"):
        return f"cannot stream: {manifest['stream_warning']}"
    is_declared = manifest["states"] or manifest["stream"]
    return "" if is_declared else f"cannot stream: this older library has nothing to carry. {remedy}"


def unmet(manifest: Mapping[str, Any], offered: Set[str]) -> list[str]:
    """The extensions that a processor lacks for the variant that comes nearest to suiting it."""
    return min((sorted(set(variant["features"]) - offered) for variant in reversed(manifest["variants"])), key=len)


def _fits(value: Any, schema: Any) -> bool:
    if isinstance(schema, dict):
        return isinstance(value, dict) and all(_fits(value.get(key), part) for key, part in schema.items())
    if isinstance(schema, list):
        return isinstance(value, list) and all(_fits(item, schema[0]) for item in value)
    return isinstance(value, schema)
