"""The child process in which the server does its long computations."""

import os
import signal
from contextlib import closing

import pytest

from preflight.model.questions.common import QuestionError, expand_host_list
from preflight.model.settings import Settings
from preflight_server.features.nodes import node_names
from preflight_server.store.database import UnavailableError
from preflight_server.tasks.worker import Worker
from tests.support.reports import finding

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("db")]


def expand(fleet, nodes):
    return expand_host_list(nodes)


def crash(fleet):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_reads_the_database_passes_errors_on_and_survives_a_crash(server, db):
    server.post(findings=[finding("pass")])
    with closing(Worker(Settings(db=db))) as worker:
        with pytest.raises(UnavailableError):
            worker.call(crash)
        with pytest.raises(QuestionError):
            worker.call(expand, "n[2-")
        with pytest.raises(RuntimeError, match="TypeError"):
            worker.call(expand)
        assert worker.call(node_names) == ["n001"]
