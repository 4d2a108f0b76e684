"""Alembic's entry point. `store.database.migrate` passes it the connection."""

from alembic import context

from preflight_server.store.tables import metadata

connection = context.config.attributes["connection"]
if connection.dialect.name == "postgresql":
    connection.exec_driver_sql("SET LOCAL statement_timeout = '6h'")  # a table may be large
# From the metadata, `op` takes only the way that constraints are named.
context.configure(connection=connection, target_metadata=metadata, render_as_batch=True)
context.run_migrations()
