"""Tuning logs: append-only files of JSON lines, each a set of named choices for one workload."""

import json
import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tvm_rnn.errors import Error, mismatch

FORMAT = 2
DEFAULT_FOLDER = Path("tuning_logs")
SHIPPED_FOLDER = Path(__file__).parents[1] / "tuning_logs"

Workload = dict[str, Any]  # the operator, its widths, the batch class, single_step, precision, threads and core


class Record(NamedTuple):
    workload: Workload
    choices: dict[str, int | str]
    origin: str  # measured, in seconds; estimated, in cycles; or counted, in instructions
    cost: float | None  # None for a candidate that failed
    default_cost: float  # the default schedule's, taken beside it
    final: bool  # a run's last comparison, as opposed to a trial

    @property
    def ratio(self) -> float:
        return math.inf if self.cost is None else self.cost / self.default_cost

    def key_to_match(self, workload: Mapping[str, Any]) -> Workload:
        """Its workload. One of format 1 has no `single_step`, so it takes that from `workload`, and fits either."""
        return {name: workload[name] for name in workload.keys() & {"single_step"}} | self.workload

    def fits(self, workload: Mapping[str, Any]) -> bool:
        return self.key_to_match(workload) == workload


def imposed(workload: Workload, choices: dict[str, int | str]) -> Record:
    """A record that makes a build take these choices. Nothing was timed, so its costs are placeholders."""
    return Record(workload, choices, "measured", 1, 1, final=True)


def append(folder: Path, record: Record) -> None:
    line = json.dumps({"format": FORMAT, **record._asdict()}, sort_keys=True).encode() + b"\n"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Several tuners may share the file, as the system appends each write whole.
        with (folder / f"{record.workload['core']}.jsonl").open("a+b", buffering=0) as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            rest = line if file.read(1) in b"\n" else b"\n" + line  # the last line may be torn
            while rest:  # a disk that fills up takes a part, and reports no error until the next write
                rest = rest[file.write(rest) :]
    except OSError as error:
        raise Error(f"cannot write to the log folder {folder}: {error.strerror}") from error


Logs = Sequence[Sequence[Record]]  # searched in order


def read(folder: Path) -> list[Record]:
    """Every whole record in a folder, oldest first within a file. A killed run may have left a torn line."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise mismatch(f"log {folder}", "a folder", "a file")
    records = []
    for path in sorted(folder.glob("*.jsonl")) if os.path.isdir(folder) else ():
        try:
            data = path.read_bytes()
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from error
        if '"format"'.encode("utf-16-le") in data:  # as Windows PowerShell saves it. Every line would look damaged.
            raise mismatch(str(path), "UTF-8 text", "UTF-16. Save it as UTF-8")
        parsed = {number: _parse(line, path) for number, line in enumerate(data.splitlines(), 1) if line.strip()}
        if damaged := [number for number, record in parsed.items() if record is None]:
            note = f"{path}: passed over {len(damaged)} damaged line(s), the first at line {damaged[0]}"
            logging.getLogger(__name__).info(note)
        records += [record for record in parsed.values() if record]
    return records


def _parse(line: bytes, path: Path) -> Record | None:
    def is_cost(value: Any) -> bool:
        return isinstance(value, int | float) and 0 < value < 1e30

    try:
        fields = json.loads(line.decode("utf-8-sig"))
        if fields["format"] > FORMAT:
            raise Error(f"{path} is from a newer tvm_rnn: expected log format {FORMAT}, found {fields['format']}")
        record = Record(*(fields[name] for name in Record._fields))
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    whole = (
        isinstance(record.workload, dict)
        and isinstance(record.choices, dict)
        and all(type(choice) in (int, str) for choice in record.choices.values())
        and record.origin in ("measured", "estimated", "counted")
        and (is_cost(record.cost) or (record.cost is None and not record.final))
        and is_cost(record.default_cost)
    )
    return record if whole else None


def best(records: Iterable[Record], workload: Mapping[str, Any]) -> Record | None:
    """The latest final record, or the best trial of a run that was cut short. Measurements beat estimates.

    In format 1 a single step and a sequence share a key, so older final records supply choices that the latest lacks.
    """
    matching = [record for record in records if record.fits(workload) and record.cost is not None]
    matching = [record for record in matching if record.origin == "measured"] or matching
    if finals := [record for record in matching if record.final]:
        return finals[-1]._replace(choices={name: choice for final in finals for name, choice in final.choices.items()})
    return min(matching, key=lambda record: record.ratio, default=None)


def near_miss(records: Iterable[Record], workloads: Sequence[Workload]) -> dict[str, tuple[Any, Any]]:
    """Why no record fits: each field in which the closest one for the same layer differs, as (found, wanted)."""
    differences = (
        {name: (key.get(name), value) for name, value in wanted.items() if key.get(name) != value}
        for record in records
        for wanted in workloads
        for key in [record.key_to_match(wanted)]
    )
    return min((found for found in differences if not found.keys() & {"operator", "widths"}), key=len, default={})
