"""Adds to the record of the public interface, and never takes anything out of it.

python -m tests.released [--stored]     # --stored also keeps examples of this version's data
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from preflight import __version__
from tests.released import interface, stored

parser = argparse.ArgumentParser()
parser.add_argument("--stored", action="store_true")
wants_stored, kept = parser.parse_args().stored, stored.STORED / __version__
if wants_stored and kept.exists():
    parser.error(f"{__version__} has its examples, which must never change; raise the version")

for variable in [name for name in os.environ if name.startswith("PREFLIGHT_")]:
    del os.environ[variable]
os.environ["PREFLIGHT_CONFIG"] = os.devnull

with tempfile.TemporaryDirectory() as scratch:
    record = interface.recorded()
    interface.write(record | interface.unrecorded(interface.current(Path(scratch)), record))
if wants_stored:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # so that no example names a folder of this machine
        stored.record(draft := Path(__version__), Path(scratch))
        shutil.copytree(draft, kept)
