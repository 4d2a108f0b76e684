# STUB server/preflight_server/store/database.py
# ruff: noqa
import importlib, sys
from preflight_server.store.database import Backend as Backend
from preflight_server.store.database import CONNECTION_DEFAULTS as CONNECTION_DEFAULTS
from preflight_server.store.database import FROZEN_SECONDS as FROZEN_SECONDS
from preflight_server.store.database import LEADER_LOCK as LEADER_LOCK
from preflight_server.store.database import LOCK_WAIT_SECONDS as LOCK_WAIT_SECONDS
from preflight_server.store.database import MIN_POSTGRES_VERSION as MIN_POSTGRES_VERSION
from preflight_server.store.database import POOL_SIZE as POOL_SIZE
from preflight_server.store.database import POSTGRES_SESSION_SETUP as POSTGRES_SESSION_SETUP
from preflight_server.store.database import Postgres as Postgres
from preflight_server.store.database import STATEMENT_SECONDS as STATEMENT_SECONDS
from preflight_server.store.database import Sqlite as Sqlite
from preflight_server.store.database import WAL_LIMIT_BYTES as WAL_LIMIT_BYTES
from preflight_server.store.database import WRITER_LOCK as WRITER_LOCK
from preflight_server.store.database import _configure_postgres as _configure_postgres
from preflight_server.store.database import _configure_sqlite as _configure_sqlite

sys.modules[__name__] = importlib.import_module("preflight_server.store.database")
