"""Parsers for the output of rccl-tests, nccl-tests and perftest."""

from dataclasses import replace

from preflight.bench.logs.collectives import parse_collective_log
from preflight.bench.logs.common import LoggedRun, host_from_label, split_by_source
from preflight.bench.logs.perftest import parse_perftest_log


def parse_log(
    text: str, file_name: str = "", counted_seconds: int | None = None
) -> list[LoggedRun]:
    """Return every benchmark run in the text.

    `file_name` may name the collective where an old log does not. A caller that ran perftest itself
    gives `counted_seconds`, the time for which perftest counted messages.
    """
    runs = []
    for label, lines in split_by_source(text).items():
        host = host_from_label(label)
        collectives = parse_collective_log(lines, file_name)
        for run in (*collectives, *parse_perftest_log(lines, counted_seconds)):
            runs.append(replace(run, hosts=(host,)) if host and not run.hosts else run)
    return runs
