"""Stores small records of which the server has only one each, such as the drain budget."""

from typing import TypeVar

from sqlalchemy import Connection, select

from preflight.model.base_record import Record
from preflight_server.store.sql import upsert
from preflight_server.store.tables import singletons

RecordType = TypeVar("RecordType", bound=Record)


def load(connection: Connection, name: str, model: type[RecordType]) -> RecordType:
    """Load the record of that name. If none is stored, return the model's defaults."""
    body = connection.scalar(select(singletons.c.body).where(singletons.c.name == name))
    return model.model_validate_json(body or "{}")


def save(connection: Connection, name: str, record: Record) -> None:
    """Store the record of that name."""
    upsert(connection, singletons, [{"name": name, "body": record.model_dump_json()}])
