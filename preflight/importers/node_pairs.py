# STUB preflight/importers/pair_workloads.py
# ruff: noqa
import importlib, sys
from preflight.importers.pair_workloads import KnownHosts as KnownHosts
from preflight.importers.pair_workloads import MAX_WORDS as MAX_WORDS
from preflight.importers.pair_workloads import Pair as Pair
from preflight.importers.pair_workloads import PairRun as PairRun
from preflight.importers.pair_workloads import guess_hosts_from_path as guess_hosts_from_path
from preflight.importers.pair_workloads import split_off_pairs as split_off_pairs

sys.modules[__name__] = importlib.import_module("preflight.importers.pair_workloads")
