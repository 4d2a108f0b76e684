"""Mounts a small disk that a test can fill."""

import contextlib
import errno

import pytest

from tests.support.network import must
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
