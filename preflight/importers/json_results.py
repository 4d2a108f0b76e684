"""JSON: our own reports or rccl-tests' records. One, a list of them, or several in a row."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from pydantic import ValidationError

from preflight.bench.logs.run import RunStatus
from preflight.importers.log_results import results_of
from preflight.importers.rccl_records import is_record, read_records
from preflight.importers.result import NotResultsError, Result, Source
from preflight.model.errors import PreflightError
from preflight.model.metric_units import directed
from preflight.model.report import Report, Status, clip

MOST_OBJECTS = 1_000_000

_START = re.compile(r"[\s\[]*\{\s*\"")
_BETWEEN = re.compile(r"[\s\[\],]*")
_PERFTEST = re.compile(r'\s*\{\s*"?test_info')


def read_json(source: Source, node: str | None, lower_is_better: bool) -> list[Result] | None:
    """None if the text is not JSON."""
    text = source.text
    if _PERFTEST.match(text):
        raise NotResultsError("perftest's JSON gives no unit; use the text that it printed")
    if not _START.match(text):
        return None
    if text.count("{") + text.count("[") > MOST_OBJECTS:
        raise NotResultsError(f"past the limit of {MOST_OBJECTS:,} objects and lists; split it")
    first = next(objects := _objects(text))
    if is_record(first[1]):
        return results_of(source, read_records(chain([first], objects)), node)
    if '"schema"' not in text:
        raise NotResultsError('JSON, but not from rccl-tests, and no report: it has no "schema"')
    return [_result(source, _report(*each), lower_is_better) for each in chain([first], objects)]


def _objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line. One at a time, so that a long list is never held whole."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (between := _BETWEEN.match(text, end)) and between.end() < len(text):
        line, start = line + text.count("\n", start, between.end()), between.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # Most often the command that wrote it was killed, and the other nodes' files are good.
            raise NotResultsError(f"line {error.lineno}: broken JSON ({error.msg})") from error
        except (RecursionError, ValueError) as error:
            raise NotResultsError(
                f"line {line}: too deep a nesting or too long a number"
            ) from error
        if not isinstance(value, dict):
            raise NotResultsError(f"line {line}: broken JSON (expected an object)")
        yield line, value


def _report(line: int, value: dict[str, Any]) -> Report:
    try:
        return Report.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = clip(".".join(map(str, first["loc"])))
        raise PreflightError(f"line {line}: not a valid report: {where}: {first['msg']}") from error


def _result(source: Source, report: Report, lower_is_better: bool) -> Result:
    invalid = [
        finding
        for finding in report.findings
        if finding.area == "bench" and finding.status in (Status.FAIL, Status.UNKNOWN)
    ]
    status: RunStatus = "incomplete" if invalid else "ok"
    if any(finding.status is Status.FAIL for finding in invalid):
        status = "failed"
    cause = "; ".join(f"{each.check} on {each.component}: {each.message}" for each in invalid)
    return Result(
        file=source.path,
        tool="report",
        id=report.id,
        time=report.time,
        node=report.node,
        measurements=[directed(each, lower_is_better, each.metric) for each in report.measurements],
        inventory=report.inventory,
        status=status,
        cause=clip(cause) or ("" if report.measurements else "the report has no measurement"),
        report=report,
    )
