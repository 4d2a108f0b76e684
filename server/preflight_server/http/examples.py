# STUB server/preflight_server/http/openapi.py
# ruff: noqa
import importlib, sys
from preflight_server.http.openapi import BASIS as BASIS
from preflight_server.http.openapi import BLOCKED as BLOCKED
from preflight_server.http.openapi import DRAIN as DRAIN
from preflight_server.http.openapi import ENFORCING as ENFORCING
from preflight_server.http.openapi import FINDING as FINDING
from preflight_server.http.openapi import MESSAGE as MESSAGE
from preflight_server.http.openapi import PARAMETERS as PARAMETERS
from preflight_server.http.openapi import REASON as REASON
from preflight_server.http.openapi import REPORT as REPORT
from preflight_server.http.openapi import REPORT_ID as REPORT_ID
from preflight_server.http.openapi import RUN_ID as RUN_ID
from preflight_server.http.openapi import TIME as TIME

sys.modules[__name__] = importlib.import_module("preflight_server.http.openapi")
