"""The background analysis of cohorts: what it reads and writes, and what may happen meanwhile."""

import itertools
import random
from contextlib import contextmanager

import pytest
from sqlalchemy import Engine, event, func, select, update

from preflight import Measurement
from preflight.analysis.stragglers.offline import NodeRun, evaluate_runs
from preflight.model.settings import Settings
from preflight_server.features.admission import decide_admission
from preflight_server.features.comparisons import load_straggler_analysis
from preflight_server.features.nodes import node_names
from preflight_server.ingest.reports import ingest_report
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import tables, uptime_clock
from preflight_server.store.cohorts import cache, members, results
from preflight_server.store.database import open_database
from preflight_server.tasks import cohort_analysis
from preflight_server.tasks.cohort_analysis import analyse_cohorts
from tests.support.reports import busbw, finding, report

pytestmark = pytest.mark.usefixtures("db")


class Site(Fleet):
    """A fleet with no background tasks, so that the test decides when to analyse."""

    def __init__(self, database):
        ticks = itertools.count()
        super().__init__(database, Settings(), lambda: 1_800_000_000 + next(ticks) / 1000)
        with database.write() as connection:
            uptime_clock.resume(connection, self.clock())

    def analyse(self):
        analyse_cohorts(self)

    def analyse_elsewhere(self):
        """Analyse as another process would, with nothing cached."""
        analyse_cohorts(Fleet(self.database, self.settings, self.clock))

    def run(self, **values):
        for name, value in values.items():
            ingest_report(self, report(name, measurements=[busbw(value)]))

    def retire(self, name):
        with self.database.write() as connection:
            members.clear_suspects(connection, name)
            members.retire(connection, name)

    def slow(self):
        return {each.node: each.confirmed for each in load_straggler_analysis(self).stragglers}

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
    """Yield the list of SQL statements that are run on the cohort tables."""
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
    """Call `interruption` once, between the next analysis and the saving of its results."""
    save = cohort_analysis._save

    def interrupted(fleet, updates):
        monkeypatch.setattr(cohort_analysis, "_save", save)
        interruption()
        save(fleet, updates)

    monkeypatch.setattr(cohort_analysis, "_save", interrupted)


def test_a_slow_node_is_blocked_by_the_analysis_and_not_by_ingest(site):
    site.run(slow=150)
    site.run(slow=150)
    assert decide_admission(site, ["slow"], admit_unknown=False).admit
    site.analyse()
    assert not decide_admission(site, ["slow"], admit_unknown=False).admit


def test_recording_takes_as_many_statements_for_88_measurements_as_for_one(site):
    def statements_for(**fields):
        sent = report("n9", **fields)
        news = {each.metric for each in sent.measurements}
        with site.database.write() as connection, statements() as seen:
            members.add_report(connection, sent, news, None, 1)
        return len(seen)

    many = [busbw(1, metric=f"m{m}", component=f"gpu{g}") for m in range(11) for g in range(8)]
    assert statements_for(findings=[finding("pass")]) == 0
    assert statements_for(measurements=many) == statements_for(measurements=many[:1]) + 1 == 5


def test_an_analysis_reads_only_changed_members_and_does_not_rewrite_suspects(site, monkeypatch):
    site.run(slow=150)
    site.analyse()
    read, from_text = [], cache.decode_member
    monkeypatch.setattr(cache, "decode_member", lambda t: read.append(t[:2]) or from_text(t))
    site.run(n2=301.001)
    with statements() as seen:
        site.analyse()
    assert read == ["n2"]
    assert [each.split()[:2] for each in seen if "SELECT" not in each] == [["UPDATE", "cohorts"]]


@pytest.mark.slow
def test_cached_fresh_and_offline_analyses_agree_as_nodes_join_change_and_leave(site, monkeypatch):
    monkeypatch.setattr(cache, "MEMBERS_PER_QUERY", 3)
    monkeypatch.setattr(results, "NODES_PER_STEP", 1)
    rng, runs, found = random.Random(1), [], set()
    names, new_names = [f"m{n}" for n in range(10)], (f"new{n}" for n in itertools.count())
    for name in node_names(site):
        site.retire(name)
    for _ in range(60):
        name = rng.choice(names)
        if rng.random() < 0.1:
            names[names.index(name)] = next(new_names)
            site.retire(name)
            runs = [run for run in runs if run.node != name]
        else:
            values = [rng.gauss(300, 1) * rng.choice([0.8, *[1] * 9]) for _ in range(4)]
            sent = [busbw(v, component=f"gpu{n}") for n, v in enumerate(values)][
                : rng.randint(3, 4)
            ]
            ingest_report(site, report(name, measurements=sent))
            runs.append(NodeRun(name, [Measurement(**each) for each in sent]))
        rng.choice([site.analyse, site.analyse, site.analyse_elsewhere])()
        stored, offline = (
            {(each.node, each.reason) for each in analysis.stragglers}
            for analysis in (load_straggler_analysis(site), evaluate_runs(runs))
        )
        assert stored == offline
        found |= stored
    assert len(found) > 10


def test_an_emptied_cohort_is_deleted_and_not_confused_with_its_recreation(site):
    site.analyse()
    for name in node_names(site):
        site.retire(name)
    assert site.count(tables.cohorts) == 0
    site.run(a=100, b=100, c=100, d=100, e=100, f=100)
    site.analyse()
    (comparison,) = load_straggler_analysis(site).comparisons
    assert (comparison.nodes, comparison.typical, site.slow()) == (6, 100, {})


@pytest.mark.parametrize("runs_again", [False, True])
def test_a_node_released_during_the_analysis_does_not_become_a_suspect(
    site, monkeypatch, runs_again
):
    def release():
        site.retire("slow")
        if runs_again:
            site.run(slow=300)

    site.run(slow=150)
    before_saving(monkeypatch, release)
    site.analyse()
    assert site.slow() == {}


def test_an_older_analysis_does_not_overwrite_a_newer_one(site, monkeypatch):
    def overtake():
        site.run(a=150, b=150, c=150, d=150, e=150, f=150, g=150)
        site.analyse_elsewhere()

    site.run(slow=150)
    before_saving(monkeypatch, overtake)
    site.analyse()
    assert (len(site.slow()), load_straggler_analysis(site).comparisons[0].nodes) == (8, 13)


def test_a_cohort_is_analysed_again_if_an_older_result_was_saved_first(site, monkeypatch):
    with site.database.read() as connection:
        wanted = results.find_stale(connection)
    older = cohort_analysis._plan_updates(site, wanted)
    site.run(slow=150)
    before_saving(monkeypatch, lambda: cohort_analysis._save(site, older))
    site.analyse()
    assert site.slow() == {"slow": False}


def test_a_half_saved_result_is_finished_by_the_next_analysis(site, monkeypatch):
    def crash_at_second_step(connection, update):
        if update.saves > update.cohort.saves:
            raise SystemExit
        return save_step(connection, update)

    save_step = results.save_step

    site.run(a=150, b=150)
    monkeypatch.setattr(results, "NODES_PER_STEP", 1)
    monkeypatch.setattr(results, "save_step", crash_at_second_step)
    with pytest.raises(SystemExit):
        site.analyse()
    monkeypatch.undo()
    assert site.slow() == {"a": False}
    site.analyse_elsewhere()
    assert site.slow() == {"a": False, "b": False}


def test_a_cohort_that_cannot_be_read_does_not_stop_the_others(site, caplog):
    ingest_report(site, report("odd", measurements=[busbw(1, metric="other")]))
    with site.database.write() as connection:
        connection.execute(update(tables.members).filter_by(node="odd").values(body="damaged"))
    site.run(slow=150)
    site.analyse()
    assert site.slow() == {"slow": False}
    assert any(each.exc_info for each in caplog.records if each.name.startswith("preflight"))


@pytest.mark.slow
def test_a_node_cannot_exceed_its_storage_limits_or_evict_its_own_suspect(site):
    def parts():
        with site.database.read() as connection:
            return results.load_latest_results(connection, ["slow"])["slow"]

    site.run(slow=150)
    site.analyse()
    for batch in range(2):
        sent = [busbw(1, metric=f"m{batch}.{n}") for n in range(members.MAX_COHORTS)]
        ingest_report(site, report("slow", measurements=sent))
    assert site.count(tables.cohorts) == members.MAX_COHORTS
    assert {each.metric[:2] for each in parts()} == {"m1", "al"}
    for batch in range(3):
        sent = [busbw(1, metric="m", component=f"{batch}.{n}") for n in range(2000)]
        ingest_report(site, report("slow", measurements=sent))
    site.analyse()
    assert (len(parts()), site.count(tables.cohorts)) == (members.MAX_PARTS, 2)
    assert site.slow() == {"slow": False}


def test_one_node_with_invented_parts_is_not_enough_peers_to_clear_a_straggler(site):
    site.run(slow=150)
    site.run(slow=150)
    site.analyse()
    ingest_report(site, report("slow", measurements=[busbw(150, engine="other")]))
    invented = [busbw(150, engine="other", component=str(n)) for n in range(8)]
    ingest_report(site, report("liar", measurements=invented))
    site.analyse()
    assert site.slow() == {"slow": True}
