"""Backup, restore and upgrade."""

import json
import shutil
from importlib import resources

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect

from preflight import PreflightError
from preflight_server.store import database
from preflight_server.store.backup import back_up, restore
from preflight_server.store.database import connect, open_database, schema_revision
from preflight_server.store.tables import metadata
from preflight_server.tasks.leadership import Leadership
from tests.support.fabric_runs import run_json
from tests.support.messages import mentions
from tests.support.processes import preflight
from tests.support.reports import busbw, finding
from tests.support.server import Server
from tests.support.tokens import token_command

pytestmark = pytest.mark.usefixtures("db")

PAGES = "nodes/ill", "nodes/well/history", "audit", "jobs", "fabric-runs", "stragglers"
NEXT_MIGRATION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "next", "{head}"

def upgrade():
    op.add_column("nodes", sa.Column("rack", sa.Text))
    {then}
"""


def fill(server):
    job = {"job": "7", "event": "start", "time": "2026-01-05T10:00:00Z"}
    for _ in range(3):
        server.post("well", findings=[finding("pass", message="é")], jobs=[job])
    server.post("ill", findings=[finding("fail")], measurements=[busbw(300)])
    server.operator.post("/api/v1/fabric-runs", json=run_json())
    return pages(server)


def pages(server):
    return {page: server.get(page) for page in PAGES}


@pytest.fixture
def next_release(tmp_path, monkeypatch):
    """Return a function that turns this code into a release with one more migration."""

    def install(then=""):
        folder = shutil.copytree(resources.files("preflight_server.migrations"), tmp_path / "next")
        head = database._scripts().get_current_head()
        (folder / "versions/next.py").write_text(NEXT_MIGRATION.format(head=head, then=then))
        monkeypatch.setattr(database, "MIGRATIONS", str(folder))

    return install


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_backup_of_a_running_server_restores_into_sqlite_and_postgresql(
    server, db, tmp_path, kind, request
):
    before, token, file = fill(server), server.token("reader"), tmp_path / "odd? name#.db"
    assert back_up(db, file)["reports"] == 4
    server.post("later")
    (new := tmp_path / "new").mkdir()
    saved = file.read_bytes()
    url = f"sqlite:///{new}/server.db"
    if kind == "postgresql":
        url = request.getfixturevalue("postgres").empty_database()
    (new / "database-url").write_text(url)

    restore(file, url)
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (saved, 0o600)
    with Server(new) as restored:
        assert pages(restored) == before
        assert restored.client(token).get("/api/v1/nodes/later").json()["last_report"] is None
        newest = restored.post("well", findings=[finding("fail")])["id"]
        assert restored.get("nodes/well/history")["history"][0]["report"]["id"] == newest


@pytest.mark.slow
def test_backup_and_restore_refuse_bad_paths_and_create_no_files(server, db, tmp_path):
    back_up(db, file := tmp_path / "backup.db")
    (tmp_path / "text").write_text("not a database, " * 100)
    (tmp_path / "empty").touch()
    for mistake, cause in (
        (lambda: back_up(db, file), "backup.db.* exists"),
        (lambda: back_up(db, tmp_path / "no/folder"), "no/folder.*No such file"),
        (lambda: back_up(f"sqlite:///{tmp_path}/typo", tmp_path / "b"), "database.*/typo"),
        (lambda: token_command("list", "--db", f"sqlite:///{tmp_path}/typo"), "database.*/typo"),
        (lambda: restore(file, "sqlite://too/few/slashes"), "SQLite.*PostgreSQL"),
        (lambda: back_up("sqlite:///~/server.db", tmp_path / "b"), "~"),
        (lambda: restore(file, db), "in use"),
        (lambda: restore(tmp_path / "text", db), "not a database"),
        (lambda: restore(tmp_path / "empty", db), "empty.*Preflight"),
    ):
        with pytest.raises(PreflightError, match=cause):
            mistake()
    assert not [each for each in tmp_path.iterdir() if each.name.startswith((".b", "b.", "typo"))]


@pytest.mark.slow
def test_the_backup_and_restore_commands_print_their_counts(server, db, tmp_path):
    fill(server)
    saved = preflight("backup", file := tmp_path / "backup.db", "--db", db)
    assert mentions(saved.stdout, file, "2 nodes", "4 reports", "1 token")
    assert json.loads(preflight("restore", file, "--json").stdout)["rows"]["reports"] == 4


def test_the_migrations_produce_the_declared_tables(server):
    with server.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        found = inspect(connection)
        for table in metadata.tables:
            assert found.get_pk_constraint(table)["name"] == f"pk_{table}"
            assert all(each["name"] for each in found.get_unique_constraints(table))


@pytest.mark.slow
def test_an_upgrade_keeps_all_data_and_the_old_release_then_refuses_the_database(
    server, db, tmp_path, next_release, monkeypatch
):
    before, old_process = fill(server), Leadership(server.fleet)
    next_release()
    back_up(db, file := tmp_path / "backup.db")  # by the new release, but of the old tables
    with Server(tmp_path) as upgraded:
        assert pages(upgraded) == before
    old_process.renew()
    assert (old_process.is_leader, "upgrade" in old_process.conflict) == (False, True)

    monkeypatch.undo()
    with pytest.raises(PreflightError, match="newer"), open_database(db):
        pass
    assert restore(file, f"sqlite:///{tmp_path}/rolled-back.db")["reports"] == 4


def test_an_upgrade_that_fails_changes_nothing(server, db, next_release):
    before = fill(server)
    next_release(then="1 / 0")
    with pytest.raises(ZeroDivisionError), open_database(db):
        pass
    with connect(db) as opened, opened.read() as connection:
        assert schema_revision(connection) != "next"
        assert "rack" not in [column["name"] for column in inspect(connection).get_columns("nodes")]
    assert pages(server) == before
