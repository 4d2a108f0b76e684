"""Judging apart from ingest: what is read, what is written, and what happens meanwhile."""

import itertools
import random
from contextlib import contextmanager

import pytest
from sqlalchemy import Engine, event, func, select, update

from preflight import Measurement
from preflight.analysis.stragglers.offline import NodeRun, judge_runs
from preflight.model.settings import Settings
from preflight_server.features.admission import admission_of
from preflight_server.features.comparisons import judgement_of
from preflight_server.features.nodes import node_names
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import tables, uptime
from preflight_server.store.cohorts import cache, members, results
from preflight_server.store.database import open_database
from preflight_server.tasks import analysis
from preflight_server.tasks.analysis import Analyst
from tests.support.reports import busbw, finding, report


class Site(Fleet):
    """A fleet with no chores, so that only the test judges."""

    def __init__(self, database):
        ticks = itertools.count()
        super().__init__(database, Settings(), lambda: 1_800_000_000 + next(ticks) / 1000)
        self.judge = Analyst(self).judge
        with database.write() as connection:
            uptime.resume(connection, self.clock())

    def run(self, **values):
        for name, value in values.items():
            self.ingest(report(name, measurements=[busbw(value)]))

    def retire(self, name):
        with self.database.write() as connection:
            members.dismiss(connection, name)
            members.retire(connection, name)

    def slow(self):
        return {each.node: each.confirmed for each in judgement_of(self).stragglers}

    def count(self, table):
        with self.database.read() as connection:
            return connection.scalar(select(func.count()).select_from(table))


@pytest.fixture
def site(db):
    with open_database(db) as database:
        site = Site(database)
        site.run(n1=300, n2=301, n3=299, n4=300.5, n5=299.5)
        yield site


@contextmanager
def statements():
    seen = []

    def note(connection, cursor, statement, *_):
        if any(table in statement for table in ("members", "cohorts", "suspects")):
            seen.append(statement)

    event.listen(Engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        event.remove(Engine, "before_cursor_execute", note)


def before_saving(monkeypatch, interruption):
    save = Analyst._save

    def interrupted(self, revised):
        monkeypatch.setattr(Analyst, "_save", save)
        interruption()
        save(self, revised)

    monkeypatch.setattr(Analyst, "_save", interrupted)


def test_ingest_judges_nothing_and_the_analyst_changes_the_state(site):
    site.run(slow=150)
    site.run(slow=150)
    assert admission_of(site, ["slow"], admit_unknown=False).admit
    site.judge()
    assert not admission_of(site, ["slow"], admit_unknown=False).admit


def test_recording_takes_as_many_statements_for_88_measurements_as_for_one(site):
    def statements_for(**fields):
        sent = report("n9", **fields)
        news = {each.metric for each in sent.measurements}
        with site.database.write() as connection, statements() as seen:
            members.record(connection, sent, news, None, 1)
        return len(seen)

    many = [busbw(1, metric=f"m{m}", component=f"gpu{g}") for m in range(11) for g in range(8)]
    assert statements_for(findings=[finding("pass")]) == 0
    assert statements_for(measurements=many) == statements_for(measurements=many[:1]) + 1 == 5


def test_a_round_reads_only_the_members_that_changed_and_leaves_suspects_be(site, monkeypatch):
    site.run(slow=150)
    site.judge()
    read, from_text = [], cache.from_text
    monkeypatch.setattr(cache, "from_text", lambda t: read.append(t[:2]) or from_text(t))
    site.run(n2=301.001)
    with statements() as seen:
        site.judge()
    assert read == ["n2"]
    assert [each.split()[:2] for each in seen if "SELECT" not in each] == [["UPDATE", "cohorts"]]


@pytest.mark.slow
def test_warm_cold_and_offline_analysts_agree_as_nodes_come_change_and_go(site, monkeypatch):
    monkeypatch.setattr(cache, "MEMBERS_PER_QUERY", 3)
    monkeypatch.setattr(results, "NODES_PER_STEP", 1)
    draw, runs, found = random.Random(1), [], set()
    names, new_names = [f"m{n}" for n in range(10)], (f"new{n}" for n in itertools.count())
    for name in node_names(site):
        site.retire(name)
    for _ in range(60):
        name = draw.choice(names)
        if draw.random() < 0.1:
            names[names.index(name)] = next(new_names)
            site.retire(name)
            runs = [run for run in runs if run.node != name]
        else:
            values = [draw.gauss(300, 1) * draw.choice([0.8, *[1] * 9]) for _ in range(4)]
            sent = [busbw(v, component=f"gpu{n}") for n, v in enumerate(values)][
                : draw.randint(3, 4)
            ]
            site.ingest(report(name, measurements=sent))
            runs.append(NodeRun(name, [Measurement(**each) for each in sent]))
        draw.choice([site.judge, site.judge, Analyst(site).judge])()
        stored, offline = (
            {(each.node, each.reason) for each in judgement.stragglers}
            for judgement in (judgement_of(site), judge_runs(runs))
        )
        assert stored == offline
        found |= stored
    assert len(found) > 10


def test_an_emptied_cohort_is_dropped_and_is_not_mistaken_for_its_successor(site):
    site.judge()
    for name in node_names(site):
        site.retire(name)
    assert site.count(tables.cohorts) == 0
    site.run(a=100, b=100, c=100, d=100, e=100, f=100)
    site.judge()
    (comparison,) = judgement_of(site).comparisons
    assert (comparison.nodes, comparison.typical, site.slow()) == (6, 100, {})


@pytest.mark.parametrize("runs_again", [False, True])
def test_a_node_released_while_it_is_judged_does_not_become_a_suspect(
    site, monkeypatch, runs_again
):
    def release():
        site.retire("slow")
        if runs_again:
            site.run(slow=300)

    site.run(slow=150)
    before_saving(monkeypatch, release)
    site.judge()
    assert site.slow() == {}


def test_an_older_judgement_does_not_overwrite_another_analysts_newer_one(site, monkeypatch):
    def overtake():
        site.run(a=150, b=150, c=150, d=150, e=150, f=150, g=150)
        Analyst(site).judge()

    site.run(slow=150)
    before_saving(monkeypatch, overtake)
    site.judge()
    assert (len(site.slow()), judgement_of(site).comparisons[0].nodes) == (8, 13)


def test_an_analyst_that_is_overtaken_by_an_older_judgement_judges_again(site, monkeypatch):
    other = Analyst(site)
    with site.database.read() as connection:
        wanted = results.stale(connection)
    older = other._revise(wanted)
    site.run(slow=150)
    before_saving(monkeypatch, lambda: other._save(older))
    site.judge()
    assert site.slow() == {"slow": False}


def test_a_judgement_that_was_half_saved_is_finished_by_the_next_analyst(site, monkeypatch):
    def crash(_):
        raise SystemExit

    site.run(a=150, b=150)
    monkeypatch.setattr(results, "NODES_PER_STEP", 1)
    monkeypatch.setattr(analysis, "WRITE_SECONDS", -1)
    monkeypatch.setattr(analysis, "sleep", crash)
    with pytest.raises(SystemExit):
        site.judge()
    monkeypatch.undo()
    assert site.slow() == {"a": False}
    Analyst(site).judge()
    assert site.slow() == {"a": False, "b": False}


def test_a_cohort_that_cannot_be_read_does_not_stop_the_others(site, caplog):
    site.ingest(report("odd", measurements=[busbw(1, metric="other")]))
    with site.database.write() as connection:
        connection.execute(update(tables.members).filter_by(node="odd").values(body="damaged"))
    site.run(slow=150)
    site.judge()
    assert site.slow() == {"slow": False}
    assert any(each.exc_info for each in caplog.records if each.name.startswith("preflight"))


@pytest.mark.slow
def test_a_node_cannot_store_more_than_its_share_nor_push_out_its_own_suspicion(site):
    def parts():
        with site.database.read() as connection:
            return results.results_of(connection, ["slow"])["slow"]

    site.run(slow=150)
    site.judge()
    for turn in range(2):
        sent = [busbw(1, metric=f"m{turn}.{n}") for n in range(members.MOST_COHORTS)]
        site.ingest(report("slow", measurements=sent))
    assert site.count(tables.cohorts) == members.MOST_COHORTS
    assert {each.metric[:2] for each in parts()} == {"m1", "al"}
    for turn in range(3):
        sent = [busbw(1, metric="m", component=f"{turn}.{n}") for n in range(2000)]
        site.ingest(report("slow", measurements=sent))
    site.judge()
    assert (len(parts()), site.count(tables.cohorts)) == (members.MOST_PARTS, 2)
    assert site.slow() == {"slow": False}


def test_one_node_with_invented_parts_is_not_the_peers_that_clear_a_moved_straggler(site):
    site.run(slow=150)
    site.run(slow=150)
    site.judge()
    site.ingest(report("slow", measurements=[busbw(150, engine="other")]))
    invented = [busbw(150, engine="other", component=str(n)) for n in range(8)]
    site.ingest(report("liar", measurements=invented))
    site.judge()
    assert site.slow() == {"slow": True}
