# STUB preflight/simulate/node.py
# ruff: noqa
import importlib, sys
from preflight.simulate.node import FIRMWARE as FIRMWARE
from preflight.simulate.node import PEER_MEMORY as PEER_MEMORY
from preflight.simulate.node import POLLARA as POLLARA
from preflight.simulate.node import Pollara as Pollara
from preflight.simulate.node import _add_nic as _add_nic
from preflight.simulate.node import _card_json as _card_json
from preflight.simulate.node import _dcqcn_text as _dcqcn_text
from preflight.simulate.node import _port_json as _port_json
from preflight.simulate.node import _purposes_text as _purposes_text
from preflight.simulate.node import _qos_text as _qos_text
from preflight.simulate.node import _statistics_json as _statistics_json
from preflight.simulate.node import add_nics as add_nics
from preflight.simulate.node import interface_name as interface_name
from preflight.simulate.node import set_nicctl as set_nicctl
from preflight.simulate.node import set_verbs as set_verbs

sys.modules[__name__] = importlib.import_module("preflight.simulate.node")
