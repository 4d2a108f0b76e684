"""Says which node a logged run speaks for, and on what hardware."""

import glob
import re
from pathlib import Path

from preflight.bench.logs import read_log
from preflight.bench.logs.collectives import InterleavedError
from preflight.bench.logs.run import LoggedRun
from preflight.importers.result import NotResultsError, Result, Source
from preflight.model.report import Finding, GpuInfo, Inventory, Status, clip

NOT_THE_NODE = re.compile(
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


def read_logged(source: Source, node: str | None) -> list[Result]:
    """`node` is for runs that name none."""
    if source.text.strip():
        try:
            runs = read_log(source.text, source.path.name)
        except InterleavedError as error:
            raise NotResultsError(str(error)) from error
    else:  # these tools buffer their output, and lose it when they are killed
        runs = [LoggedRun("unknown", None, "incomplete", "the file is empty")]
    return results_of(source, runs, node)


def results_of(source: Source, runs: list[LoggedRun], node: str | None) -> list[Result]:
    if not runs:
        raise NotResultsError(
            "not a log of rccl-tests, nccl-tests or perftest, a report, or a table with the "
            "columns node, component, metric and value"
        )
    return [_result(source, place, run, node) for place, run in enumerate(runs)]


def _result(source: Source, place: int, run: LoggedRun, given: str | None) -> Result:
    # perftest never names its nodes, so the user's word settles whose run it was.
    is_shared = run.spans_nodes and not (run.tool == "perftest" and given)
    named = run.hosts[0] if run.hosts else given
    node = None if is_shared else named or node_in_name(source.path)
    return Result(
        file=source.path,
        tool=run.tool,
        id=source.id_of(place, node),
        time=source.modified,
        node=node,
        measurements=run.measurements(),
        inventory=_inventory(run),
        findings=_findings(run),
        status=run.status,
        cause=run.cause or _why_unattributed(run, node),
        is_named_by_file=not named,
        log=run,
    )


def node_in_name(path: Path) -> str | None:
    """What is left of the file's name, else of its folder's, without the words for the test."""
    folder = path.absolute().parent
    by_file, by_folder = _leftover(path.name), _leftover(folder.name)
    if by_file is None or (re.fullmatch(r"\D+|gpu\d", by_file) and _has_namesake(path)):
        return by_folder or by_file
    return by_file


def _leftover(name: str) -> str | None:
    words = re.findall(r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*", NOT_THE_NODE.sub(" ", name))
    return clip("_".join(words)) or None


def _has_namesake(path: Path) -> bool:
    """As where every node has a folder, each with its own run.log."""
    folder = path.absolute().parent
    namesakes = folder.parent.glob(f"*/{glob.escape(path.name)}")
    return any(namesake.parent != folder for namesake in namesakes)


def _why_unattributed(run: LoggedRun, node: str | None) -> str:
    if node is None and run.spans_nodes:
        where = f"on {len(run.hosts)} nodes" if run.hosts else "on more ranks than a usual node has"
        where = "between two ports" if run.tool == "perftest" else where
        return f"not attributed: it ran {where}, so its speed is not one node's"
    if node is None:
        return "not attributed: neither the log nor its name tells the node"
    if run.metric is None:
        return "the log does not tell its collective; put it in the file's name, as in all_gather"
    return ""


def _inventory(run: LoggedRun) -> Inventory | None:
    """One entry stands for them all, since old logs give no usable address."""
    if run.gpu_model is None:
        return None
    instinct = set(re.findall(r"\bMI\d{2,3}[XA]?\b", run.gpu_model))
    model = instinct.pop() if len(instinct) == 1 else run.gpu_model
    return Inventory(gpus=[GpuInfo(pci="unknown", model=model)])


def _findings(run: LoggedRun) -> list[Finding]:
    if run.status == "ok":
        return []
    subject = "rdma" if run.tool == "perftest" else (run.metric or "").partition(".")[0]
    status = Status.FAIL if run.has_wrong_values else Status.UNKNOWN
    check = f"bench.{subject or 'run'}"
    return [Finding(check=check, status=status, component=run.component, message=run.cause)]
