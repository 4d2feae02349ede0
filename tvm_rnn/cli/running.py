"""`run`, and the inputs that commands read or make up."""

import io
import math
import sys
import warnings
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from tvm_rnn import limits, loading
from tvm_rnn.cli.report import Report, table
from tvm_rnn.errors import Error, mismatch, one_of
from tvm_rnn.files import check_replaceable, replace_files
from tvm_rnn.runtime import library as library_format
from tvm_rnn.runtime.inputs import free_sizes

_UNNAMED = "arr_0"  # as np.savez calls it


def read_arrays(path: str) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            if file.peek().startswith(np.lib.format.MAGIC_PREFIX):
                return {_UNNAMED: np.lib.format.read_array(file)}
            with np.lib.npyio.NpzFile(file) as arrays:
                return dict(arrays)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise mismatch(path, "an .npy or .npz file of numeric arrays", f"another kind of file ({error})") from error


def named(
    arrays: dict[str, np.ndarray], manifest: Mapping[str, Any], carried: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """An array without a name is the model's one required input."""
    if _UNNAMED not in arrays or any(spec["name"] == _UNNAMED for spec in manifest["inputs"]):
        return arrays
    required = [spec["name"] for spec in manifest["inputs"] if not spec["optional"] and spec["name"] not in carried]
    if len(required) != 1 or required[0] in arrays or "arr_1" in arrays:
        example = ", ".join(f"{name}=..." for name in required)
        raise mismatch("--input", f"arrays by name, as np.savez(file, {example}) saves them", "one without a name")
    return {required[0] if name == _UNNAMED else name: array for name, array in arrays.items()}


def made_up_inputs(manifest: Mapping[str, Any], shapes: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Floats from 0 to 1, valid ids and full lengths, with a batch of 1 and 16 of any other free dimension."""
    specs, rng = manifest["inputs"], np.random.default_rng(0)
    for name in set(shapes) - {spec["name"] for spec in specs}:
        raise mismatch("an input name in shapes", one_of(spec["name"] for spec in specs), repr(name))
    sizes, axes = free_sizes(specs, shapes), manifest["stream"].get("inputs", {})
    time = [spec["shape"][axes[spec["name"]]] for spec in specs if spec["name"] in axes]
    for dim in manifest["dims"]:
        implied = (sizes.get(rule["equals"], rule["equals"]) for rule in manifest["implied"] if rule["dim"] == dim)
        usual = 1 if "batch" in dim.lower() else 16 * manifest["stream"].get("stride", 1) if dim in time else 16
        sizes.setdefault(dim, next((size for size in implied if isinstance(size, int)), usual))
    rules = {check["name"]: (check["rule"], sizes.get(check["limit"], check["limit"])) for check in manifest["checks"]}

    def values(name: str, shape: list[int], dtype: str) -> np.ndarray:
        limits.check(f"the elements of input {name!r}", math.prod(shape), limits.TENSOR_ELEMENTS)
        rule, limit = rules.get(name, ("index", 2))
        limit = limit if isinstance(limit, int) else 1
        if rule == "offsets":
            return np.linspace(0, limit, shape[0])
        if rule in ("length", "divisor"):
            return np.full(shape, limit or 1)
        return rng.random(shape) if "float" in dtype else rng.integers(max(limit, 1), size=shape)

    needed = [(s["name"], [sizes.get(dim, dim) for dim in s["shape"]], s["dtype"]) for s in specs if not s["optional"]]
    arrays = {name: values(name, shape, dtype).astype(dtype) for name, shape, dtype in needed}
    print("made-up inputs: " + ", ".join(f"{name} {shape}" for name, shape, _ in needed), file=sys.stderr)
    return arrays


def _holds_only_arrays(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def run(library: str, input: str | None, output: str, device: str) -> Report:
    check_replaceable(Path(output), "an .npz file", (".npz", ".npy"), _holds_only_arrays)
    if Path(output).suffix.lower() == ".npy":
        warnings.warn(f"{output} will be an .npz file, with an array for each output by name", stacklevel=1)
    inputs = named(read_arrays(input), library_format.read(Path(library)).manifest) if input else {}
    with loading.load(library, device) as net:
        outputs = net.run(inputs)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:  # np.savez would take an output named "file" for its own argument
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    replace_files({Path(output): content.getvalue()})
    shapes = {name: list(array.shape) for name, array in outputs.items()}
    return Report({"output": output, "shapes": shapes}, [*table(list(shapes.items())), f"wrote {output}"])
