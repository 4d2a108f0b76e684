"""Small records of which the server has one each, such as the drain budget."""

from typing import TypeVar

from sqlalchemy import Connection, select

from preflight.model.report import Record
from preflight_server.store.sql import upsert
from preflight_server.store.tables import notes

Note = TypeVar("Note", bound=Record)


def load(connection: Connection, name: str, shape: type[Note]) -> Note:
    body = connection.scalar(select(notes.c.body).where(notes.c.name == name))
    return shape.model_validate_json(body or "{}")


def save(connection: Connection, name: str, note: Record) -> None:
    upsert(connection, notes, [{"name": name, "body": note.model_dump_json()}])
