"""SQL helpers that work on both databases, with a text that is the same for any number of rows.

Building a statement costs several times as much as running it, so those that every report needs are
built once.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    Dialect,
    Table,
    TextClause,
    TypeDecorator,
    bindparam,
    text,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import NullType


def is_in(column: ColumnElement[str], parameter: str = "names") -> ColumnElement[bool]:
    """Build `column IN (...)`, for any number of strings that are passed as `parameter`."""
    return _Among(column, bindparam(parameter, type_=_Texts())).as_comparison(1, 2)


def upsert(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert each row, or update the given columns of the row that has its primary key."""
    if rows:
        connection.execute(_build_upsert(table, tuple(rows[0])), rows)


@cache
def _build_upsert(table: Table, columns: tuple[str, ...]) -> TextClause:
    # SQLAlchemy's own upsert has one class for each database, and is compiled again at each use.
    key = [column.name for column in table.primary_key]
    updates = (f'"{name}" = excluded."{name}"' for name in columns if name not in key)
    quoted, values = (f'"{name}"' for name in columns), (f":{name}" for name in columns)
    return text(
        f"INSERT INTO {table.name} ({', '.join(quoted)}) VALUES ({', '.join(values)}) "
        f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {', '.join(updates)}"
    )


class _Texts(TypeDecorator[Collection[str]]):
    """Passes a collection of strings to the database as one JSON array."""

    impl, cache_ok = NullType, True

    def process_bind_param(self, value: Collection[str] | None, dialect: Dialect) -> str:
        return json.dumps(list(value or ()))


class _Among(FunctionElement[bool]):
    """The expression of `among`, which each database compiles in its own way."""

    type, inherit_cache = Boolean(), True


@compiles(_Among, "sqlite")
def _among_in_sqlite(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, texts = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({texts}))"


@compiles(_Among)
def _among_in_postgres(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, texts = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = ANY (ARRAY(SELECT json_array_elements_text(CAST({texts} AS json))))"
