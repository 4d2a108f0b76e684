"""SQL helpers that work on both databases, with a text that is the same for any number of rows.

Building a statement costs several times as much as running it, so those that every report needs are
built once.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Dialect, Executable, Row, Select, Table
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.expression import TextClause, bindparam, text, true
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import Boolean, NullType, TypeDecorator

Rows = Sequence[Mapping[str, Any]]


def is_in(column: ColumnElement[str], parameter: str = "names") -> ColumnElement[bool]:
    """Build `column IN (...)`, for any number of strings that are passed as `parameter`."""
    return _IsIn(column, bindparam(parameter, type_=_Texts())).as_comparison(1, 2)


def is_in_or_all(column: ColumnElement[str], names: Collection[str] | None) -> ColumnElement[bool]:
    """Build `is_in(column)`, or for `names=None`, which means every node, no condition."""
    return true() if names is None else is_in(column)


def execute_each(connection: Connection, statement: Executable, rows: Rows) -> None:
    """Run a statement for each row. Given no rows, SQLAlchemy would run it once."""
    if rows:
        connection.execute(statement, rows)


def select_page(
    connection: Connection, query: Select[Any], limit: int, before: int | None
) -> tuple[Sequence[Row[Any]], int | None]:
    """Return a page of rows by falling `position`, and the next page's cursor if there is one."""
    position = query.selected_columns.position
    if before is not None:
        query = query.where(position < before)
    rows = connection.execute(query.order_by(position.desc()).limit(limit + 1)).all()
    return rows[:limit], rows[limit - 1].position if rows[limit:] else None


def upsert(connection: Connection, table: Table, rows: Rows) -> None:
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


class _IsIn(FunctionElement[bool]):
    """The expression of `is_in`, which each database compiles in its own way."""

    type, inherit_cache = Boolean(), True


@compiles(_IsIn, "sqlite")
def _compile_for_sqlite(element: _IsIn, compiler: SQLCompiler, **options: Any) -> str:
    column, texts = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({texts}))"


@compiles(_IsIn)
def _compile_for_postgres(element: _IsIn, compiler: SQLCompiler, **options: Any) -> str:
    column, texts = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = ANY (ARRAY(SELECT json_array_elements_text(CAST({texts} AS json))))"
