"""Reads Preflight's reports and rccl-tests' records from JSON: one, a list, or several in a row."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from pydantic import ValidationError

from preflight.bench.logs.run import RunStatus
from preflight.importers.log_results import results_from_runs
from preflight.importers.rccl_records import is_record, read_records
from preflight.importers.result import NotResultsError, Result, Source
from preflight.model.errors import PreflightError
from preflight.model.metric_units import with_direction
from preflight.model.record import clip
from preflight.model.report import Report, Status

MAX_OBJECTS = 1_000_000

_START = re.compile(r"[\s\[]*\{\s*\"")
_SEPARATORS = re.compile(r"[\s\[\],]*")
_PERFTEST = re.compile(r'\s*\{\s*"?test_info')


def read_json(source: Source, node: str | None, lower_is_better: bool) -> list[Result] | None:
    """Return the results in a JSON file, or None if the text is not JSON."""
    text = source.text
    if _PERFTEST.match(text):
        raise NotResultsError("perftest's JSON gives no unit; use the text that it printed")
    if not _START.match(text):
        return None
    if text.count("{") + text.count("[") > MAX_OBJECTS:
        raise NotResultsError(f"exceeds the limit of {MAX_OBJECTS:,} objects and lists; split it")
    first = next(objects := _parse_objects(text))
    if is_record(first[1]):
        return results_from_runs(source, read_records(chain([first], objects)), node)
    if '"schema"' not in text:
        raise NotResultsError('JSON, but neither from rccl-tests nor a report with a "schema"')
    return [
        _result_from_report(source, _parse_report(*numbered), lower_is_better)
        for numbered in chain([first], objects)
    ]


def _parse_objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object with its line number, so that a long list is never all in memory."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (separators := _SEPARATORS.match(text, end)) and separators.end() < len(text):
        line, start = line + text.count("\n", start, separators.end()), separators.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # Most often the command that wrote it was killed, and the other nodes' files are good.
            raise NotResultsError(f"line {error.lineno}: broken JSON ({error.msg})") from error
        except (RecursionError, ValueError) as error:
            reason = "the JSON is nested too deeply, or a number is too long"
            raise NotResultsError(f"line {line}: {reason}") from error
        if not isinstance(value, dict):
            raise NotResultsError(f"line {line}: broken JSON (expected an object)")
        yield line, value


def _parse_report(line: int, value: dict[str, Any]) -> Report:
    try:
        return Report.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = clip(".".join(map(str, first["loc"])))
        raise PreflightError(f"line {line}: not a valid report: {where}: {first['msg']}") from error


def _result_from_report(source: Source, report: Report, lower_is_better: bool) -> Result:
    bench_findings = (finding for finding in report.findings if finding.area == "bench")
    bad_findings = [f for f in bench_findings if f.status in (Status.FAIL, Status.UNKNOWN)]
    status: RunStatus = "incomplete" if bad_findings else "ok"
    if any(finding.status is Status.FAIL for finding in bad_findings):
        status = "failed"
    cause = "; ".join(f"{f.check} on {f.component}: {f.message}" for f in bad_findings)
    return Result(
        file=source.path,
        tool="report",
        id=report.id,
        time=report.time,
        node=report.node,
        measurements=[with_direction(m, lower_is_better, m.metric) for m in report.measurements],
        inventory=report.inventory,
        status=status,
        cause=clip(cause) or ("" if report.measurements else "the report has no measurement"),
        report=report,
    )
