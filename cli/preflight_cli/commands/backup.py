"""`preflight backup` and `preflight restore`: back up and restore the server's database."""

import json
import os
from pathlib import Path

import click

from preflight.model.units import format_count
from preflight_cli import options
from preflight_cli.server_database import sqlite_file
from preflight_cli.settings import load_server_settings
from preflight_server.store.backup import back_up
from preflight_server.store.backup import restore as restore_database

HELP_SECTION = "server", 30


@click.command()
@click.argument("file", type=options.PATH)
@options.db
@options.as_json
def backup(file: Path, db: str | None, as_json: bool) -> None:
    """Copy the server's database to FILE. The server can keep running."""
    rows = back_up(load_server_settings(db=db).database_url, file)
    _print_row_counts(rows, f"Saved in {file}", as_json)


@click.command()
@click.argument("file", type=options.PATH)
@options.db
@options.as_json
def restore(file: Path, db: str | None, as_json: bool) -> None:
    """Fill a new SQLite or PostgreSQL database from the backup FILE."""
    file.open("rb").close()  # fails with the cause, which SQLite would not give
    settings = load_server_settings(db=db)
    rows = restore_database(file, settings.database_url)
    if os.geteuid() == 0 and (restored := sqlite_file(settings)):  # or the server could not open it
        folder = restored.parent.stat()
        os.chown(restored, folder.st_uid, folder.st_gid, follow_symlinks=False)
    _print_row_counts(rows, "Restored", as_json)


def _print_row_counts(rows: dict[str, int], heading: str, as_json: bool) -> None:
    counts = (format_count(rows[f"{noun}s"], noun) for noun in ("node", "report", "token"))
    click.echo(json.dumps({"rows": rows}) if as_json else f"{heading}: {', '.join(counts)}")
