"""Turns benchmark logs, rccl-tests' JSON and Preflight's own reports into results."""

import glob
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from preflight.bench.logs import parse_log
from preflight.bench.logs.collectives import InterleavedError
from preflight.bench.logs.common import LoggedRun, RunStatus
from preflight.importers.rccl_records import is_record, read_records
from preflight.importers.result import NotResultsError, Result, Source
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.report import Finding, GpuInfo, Inventory, Report, Status
from preflight.model.units import with_direction

# The parts of a file's name that describe the test, and so are not a node's name.
TEST_WORDS = re.compile(
    r"""(?<![a-z0-9])(?:
      [nr]ccl(?:.?tests?)? | perftest | (?:ib.)?(?:write|read|send|atomic).(?:bw|lat)
    | all.?reduce | all.?gather | reduce.?scatter | all.?to.?all | send.?recv | broadcast | perf
    | server | client | loopback | results? | output | logs? | txt | (?:std)?(?:out|err)
    | csv | jsonl?
    | (?:mlx\d|ionic|bnxt_re|rxe|rdma)_?\d+ | (?:run|try|rep)[-_]?\d+ | \d+gpus?
    | 20\d\d-?[01]\d-?[0-3]\d(?:[t_-]\d\d[:-]?\d\d(?:[:-]?\d\d)?z?)?
    )(?![a-z0-9])""",
    re.X | re.I,
)

MAX_OBJECTS = 1_000_000

_JSON_START = re.compile(r"[\s\[]*\{\s*\"")
_JSON_SEPARATORS = re.compile(r"[\s\[\],]*")
_PERFTEST_JSON = re.compile(r'\s*\{\s*"?test_info')


def read_log_results(source: Source, node: str | None) -> list[Result]:
    """Return a result for each run in a text log. `node` is for runs that name none."""
    if not source.text.strip():  # these tools buffer their output, and lose it when they are killed
        empty = LoggedRun("unknown", None, "incomplete", "the file is empty")
        return results_from_runs(source, [empty], node)
    try:
        return results_from_runs(source, parse_log(source.text, source.path.name), node)
    except InterleavedError as error:
        raise NotResultsError(str(error)) from error


def results_from_runs(source: Source, runs: list[LoggedRun], node: str | None) -> list[Result]:
    """Return a result for each parsed run, or raise `NotResultsError` if there are none."""
    if not runs:
        raise NotResultsError(
            "not a log of rccl-tests, nccl-tests or perftest, a report, or a table with the "
            "columns node, component, metric and value"
        )
    return [_result_from_run(source, index, run, node) for index, run in enumerate(runs)]


def _result_from_run(source: Source, index: int, run: LoggedRun, given_node: str | None) -> Result:
    # perftest never names its nodes, so --node decides whose run it was.
    is_multi_node = run.spans_nodes and not (run.tool == "perftest" and given_node)
    named_node = run.hosts[0] if run.hosts else given_node
    node = None if is_multi_node else named_node or guess_node_from_path(source.path)
    return Result(
        file=source.path,
        tool=run.tool,
        id=source.make_id(index, node),
        time=source.modified,
        node=node,
        measurements=run.measurements(),
        inventory=_inventory(run),
        findings=_findings(run),
        status=run.status,
        cause=run.cause or _why_unattributed(run, node),
        is_named_by_file=not named_node,
        log=run,
    )


def guess_node_from_path(path: Path) -> str | None:
    """Guess the node from what is left of the file's name without the words for the test.

    The folder's name is used if nothing is left, or only a word that other folders' files share.
    """
    folder = path.absolute().parent
    from_file, from_folder = _without_test_words(path.name), _without_test_words(folder.name)
    if from_file is None or (re.fullmatch(r"\D+|gpu\d", from_file) and _is_in_sibling_folder(path)):
        return from_folder or from_file
    return from_file


def _without_test_words(name: str) -> str | None:
    words = re.findall(r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*", TEST_WORDS.sub(" ", name))
    return clip("_".join(words)) or None


def _is_in_sibling_folder(path: Path) -> bool:
    """Return whether a folder beside this one has a file of the same name, such as run.log."""
    folder = path.absolute().parent
    matches = folder.parent.glob(f"*/{glob.escape(path.name)}")
    return any(match.parent != folder for match in matches)


def _why_unattributed(run: LoggedRun, node: str | None) -> str:
    if node is None and run.spans_nodes:
        if run.tool == "perftest":
            where = "between two ports"
        elif run.hosts:
            where = f"on {len(run.hosts)} nodes"
        else:
            where = "on more ranks than one node usually has"
        return f"not attributed to one node: it ran {where}"
    if node is None:
        return "not attributed to a node: neither the log nor its file name names one"
    if run.metric is None:
        return "the log does not name its collective; add it to the file name, as in all_gather"
    return ""


def _inventory(run: LoggedRun) -> Inventory | None:
    """Return an inventory with one GPU for all, since old logs give no usable PCI address."""
    if run.gpu_model is None:
        return None
    instinct_models = set(re.findall(r"\bMI\d{2,3}[XA]?\b", run.gpu_model))
    model = instinct_models.pop() if len(instinct_models) == 1 else run.gpu_model
    return Inventory(gpus=[GpuInfo(pci="unknown", model=model)])


def _findings(run: LoggedRun) -> list[Finding]:
    if run.status == "ok":
        return []
    subject = "rdma" if run.tool == "perftest" else (run.metric or "").partition(".")[0]
    status = Status.FAIL if run.has_wrong_values else Status.UNKNOWN
    check = f"bench.{subject or 'run'}"
    return [
        Finding(
            check=check, status=status, component=run.component, message=run.cause, action="inspect"
        )
    ]


def read_json(source: Source, node: str | None, lower_is_better: bool) -> list[Result] | None:
    """Return the results in a JSON object, a list, or several in a row; None if it is not JSON."""
    text = source.text
    if _PERFTEST_JSON.match(text):
        raise NotResultsError("perftest's JSON gives no unit; use the text that it printed")
    if not _JSON_START.match(text):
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
    while (gap := _JSON_SEPARATORS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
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
