"""Mounts a small disk that a test can fill."""

import contextlib
import errno
import os
import tempfile
from pathlib import Path

import pytest

from tests.support.network import must
from tests.support.postgres import UNPRIVILEGED
from tests.support.processes import require


@contextlib.contextmanager
def small_disk(folder, mib=4):
    """Mount a small tmpfs, and yield a function that fills it and returns the filler file."""

    def fill():
        with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
            (folder / "filler").write_bytes(bytes(2 * mib << 20))
        return folder / "filler"

    require("mount", root=True)
    must("mount", "-t", "tmpfs", "-o", f"size={mib}m,mode=700", "tmpfs", folder)
    try:
        yield fill
    finally:
        must("umount", "--lazy", folder)


@contextlib.contextmanager
def database_on_small_disk(folder, db, request):
    """Put the database of servers in `folder` on a small disk. Yield its URL, and `fill`."""
    with contextlib.ExitStack() as stack:
        postgres = request.getfixturevalue("postgres") if db.startswith("postgresql") else None
        disk = Path(tempfile.mkdtemp(dir=postgres.folder if postgres else folder))
        fill = stack.enter_context(small_disk(disk, mib=16))
        url = f"sqlite:///{disk}/server.db"
        if postgres:
            os.chown(disk, UNPRIVILEGED["user"], UNPRIVILEGED["group"])
            postgres.execute(f"CREATE TABLESPACE small LOCATION '{disk}'")
            stack.callback(postgres.execute, "DROP TABLESPACE small")
            url = postgres.empty_database(options="TEMPLATE migrated TABLESPACE small")
            stack.callback(postgres.drop, url)
        (folder / "database-url").write_text(url)
        yield url, fill
