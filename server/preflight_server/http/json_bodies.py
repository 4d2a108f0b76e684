# STUB server/preflight_server/http/routing.py
# ruff: noqa
import importlib, sys
from preflight_server.http.routing import MAX_DEPTH as MAX_DEPTH
from preflight_server.http.routing import Shape as Shape
from preflight_server.http.routing import _JsonRequest as _JsonRequest
from preflight_server.http.routing import _invalid_json as _invalid_json
from preflight_server.http.routing import openapi_body as openapi_body
from preflight_server.http.routing import parse_body as parse_body
from preflight_server.http.routing import read_body as read_body

sys.modules[__name__] = importlib.import_module("preflight_server.http.routing")
