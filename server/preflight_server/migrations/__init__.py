"""Alembic's migration scripts. The server applies them whenever it opens a database."""
