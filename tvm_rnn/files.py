"""Writes files so that a reader, or a crash, never meets half of one."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tvm_rnn.errors import Error, mismatch

MODEL_SUFFIXES = {".onnx": "onnx", ".param": "ncnn", ".tflite": "tflite"}  # and the frontend of each


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise mismatch(name, "a path", repr(value) if isinstance(value, str) else type(value).__name__)
    return Path(value)


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """Writes all the files under other names, and only then renames them."""
    drafts = {path: path.parent / f".{uuid.uuid4().hex}.partial" for path in contents}
    try:
        for path, draft in drafts.items():
            if path.is_dir():
                raise mismatch(str(path), "a file name", "a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
    finally:
        for draft in drafts.values():
            if os.path.lexists(draft):
                draft.unlink()
