"""Reads files and folders, and tells each file's format from what it holds."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import islice
from pathlib import Path

from preflight.importers.csv_results import TableReader
from preflight.importers.csv_table import read_table
from preflight.importers.json_results import read_json
from preflight.importers.log_results import read_logged, results_of
from preflight.importers.rccl_records import csv_records, is_summary, read_records, read_summary
from preflight.importers.result import NotResultsError, Result, Skipped, Source
from preflight.model.errors import PreflightError
from preflight.model.report import clip
from preflight.model.text import MOST_LINES, decode, strip_colours
from preflight.model.units import MIB, counted, size

MOST_FILES = 50_000
LARGEST_FILE_BYTES = 64 * MIB
MOST_VALUES = 8_000_000  # in one file: the cells of a table, or the members of JSON
_PACKED = re.compile(r"\.(t?gz|bz2|xz|zst|zip|tar|xlsx?|ods)$", re.I)


@dataclass(frozen=True)
class Brought:
    results: list[Result] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, results: list[Result], skipped: list[Skipped]) -> None:
        self.results.extend(results)
        self.skipped.extend(skipped)


def read_results(
    paths: Sequence[Path], node: str | None = None, lower_is_better: bool = False
) -> Brought:
    """`node` is for logs that name none. Raises if no file holds results, or one holds bad ones."""
    brought, tables = Brought(), TableReader(lower_is_better)
    found = list(islice(_files(paths, brought.skipped), MOST_FILES + 1))
    if len(found) > MOST_FILES:
        raise PreflightError(f"more than {MOST_FILES:,} files; name a smaller folder")
    summaries = []
    for path in {os.path.realpath(path): path for path in found}.values():
        with _reading(path, brought):
            source = _source(path)
            if (results := read_json(source, node, lower_is_better)) is not None:
                brought.results.extend(results)
            elif records := csv_records(source.text):
                brought.results.extend(results_of(source, read_records(records), node))
            elif is_summary(source.text):
                summaries.append(source)
            elif table := read_table(source.text, path.suffix.lower() in (".csv", ".tsv")):
                brought.add(*tables.read(source, table))
            else:
                brought.results.extend(read_logged(source, node))
    has_logs = any(result.log and result.log.rows for result in brought.results)
    for source in summaries:
        with _reading(source.path, brought):
            if has_logs:
                raise NotResultsError("a summary, which is read only where there are no logs")
            brought.add(*tables.read(source, read_summary(source.text)))
    if not brought.results:
        raise PreflightError(_why_nothing(paths, brought.skipped))
    brought.notes.extend(tables.notes())
    return brought


def shown(path: Path) -> str:
    return clip(os.fsencode(path).decode(errors="replace"), 1000)


@contextmanager
def _reading(path: Path, brought: Brought) -> Iterator[None]:
    try:
        yield
    except NotResultsError as error:
        brought.skipped.append(Skipped(path, str(error)))
    except PreflightError as error:
        raise PreflightError(f"{shown(path)}: {error}") from error


def _files(paths: Sequence[Path], skipped: list[Skipped]) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        skipped.append(Skipped(Path(error.filename), str(error.strerror)))

    for path in paths:
        if not os.path.exists(path):
            raise PreflightError(f"{shown(path)}: no such file or folder")
        if not path.is_dir():
            yield path
        for folder, folders, names in os.walk(path, onerror=unreadable) if path.is_dir() else ():
            folders[:] = _visible(folders)
            links = [name for name in folders if os.path.islink(Path(folder, name))]
            for file in (Path(folder, name) for name in [*_visible(names), *links]):
                if os.path.isfile(file):
                    yield file
                else:
                    skipped.append(Skipped(file, "not a plain file; name it to have it read"))


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _source(path: Path) -> Source:
    if _PACKED.search(path.name):
        raise NotResultsError("unpack an archive first, and save a workbook as CSV")
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            is_too_large = status.st_size > LARGEST_FILE_BYTES
            data = b"" if is_too_large else file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise NotResultsError(str(error.strerror)) from error
    if is_too_large or len(data) > LARGEST_FILE_BYTES:
        fix = "split it, or take out its debug lines"
        raise NotResultsError(f"larger than {size(LARGEST_FILE_BYTES)}; {fix}")
    if sum(map(data.count, b",;\t|")) > MOST_VALUES:
        raise NotResultsError(f"past the limit of {MOST_VALUES:,} values; split it")
    if max(map(data.count, b"\n\r")) > MOST_LINES:
        raise NotResultsError(f"past the limit of {MOST_LINES:,} lines; split it")
    # A pasted log is full of no-break spaces.
    text = unicodedata.normalize("NFKC", strip_colours(decode(data)))
    modified = datetime.fromtimestamp(status.st_mtime, timezone.utc)
    return Source(path, text, hashlib.sha256(data).hexdigest(), modified)


def _why_nothing(paths: Sequence[Path], skipped: list[Skipped]) -> str:
    if not skipped:
        return f"{shown(paths[0])} holds no file"
    others = f" (and no results in {counted(len(skipped) - 1, 'other file')})" * (len(skipped) > 1)
    return f"{shown(skipped[0].file)}: {skipped[0].reason}{others}"
