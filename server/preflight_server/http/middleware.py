# STUB server/preflight_server/http/auth.py
# ruff: noqa
import importlib, sys
from preflight_server.http.auth import ANYONE as ANYONE
from preflight_server.http.auth import AuthMiddleware as AuthMiddleware
from preflight_server.http.auth import BODY_SECONDS as BODY_SECONDS
from preflight_server.http.auth import BURST_SECONDS as BURST_SECONDS
from preflight_server.http.auth import BYTES_PER_REQUEST as BYTES_PER_REQUEST
from preflight_server.http.auth import Caller as Caller
from preflight_server.http.auth import MAX_BODY_MIB as MAX_BODY_MIB
from preflight_server.http.auth import MAX_TOKEN_LOOKUPS as MAX_TOKEN_LOOKUPS
from preflight_server.http.auth import RateLimit as RateLimit
from preflight_server.http.auth import SERVED_WHILE_UNWRITABLE as SERVED_WHILE_UNWRITABLE
from preflight_server.http.auth import SWEEP_SECONDS as SWEEP_SECONDS
from preflight_server.http.auth import TOKEN_PATHS as TOKEN_PATHS
from preflight_server.http.auth import _limit_body as _limit_body

sys.modules[__name__] = importlib.import_module("preflight_server.http.auth")
