# STUB server/preflight_server/http/serving.py
# ruff: noqa
import importlib, sys
from preflight_server.http.serving import Tls as Tls
from preflight_server.http.serving import _ANY_DATE as _ANY_DATE
from preflight_server.http.serving import _create_context as _create_context
from preflight_server.http.serving import _require_pem as _require_pem
from preflight_server.http.serving import _validity_period as _validity_period
from preflight_server.http.serving import load_tls as load_tls

sys.modules[__name__] = importlib.import_module("preflight_server.http.serving")
