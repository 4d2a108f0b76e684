"""Works out from the modes of files what another user, such as SlurmUser, may do with them."""

import os
import pwd
import stat
from collections.abc import Sequence
from pathlib import Path


def can_access(user: str, path: Path, access: int) -> bool:
    """Return whether a file and its folders give a user `os.R_OK` or `os.X_OK` on the file."""
    account = pwd.getpwnam(user)
    groups = os.getgrouplist(user, account.pw_gid)

    def allows(target: Path, access: int) -> bool:
        status = target.stat()
        if account.pw_uid == 0:
            return access != os.X_OK or target.is_dir() or bool(status.st_mode & 0o111)
        if status.st_uid == account.pw_uid:
            return bool(status.st_mode >> 6 & access)
        if status.st_gid in groups:
            return bool(status.st_mode >> 3 & access)
        return bool(status.st_mode & access)

    return allows(path, access) and all(allows(folder, os.X_OK) for folder in path.parents)


def find_writable_by_others(paths: Sequence[Path]) -> Path | None:
    """Return the first of these paths or their parents that a user other than root can change."""
    for path in dict.fromkeys(step for leaf in paths for step in (leaf, *leaf.parents)):
        status = path.stat()
        is_sticky = status.st_mode & stat.S_ISVTX and stat.S_ISDIR(status.st_mode)
        unsafe_bits = 0o002 if status.st_gid == 0 else 0o022
        if status.st_uid != 0 or (status.st_mode & unsafe_bits and not is_sticky):
            return path
    return None
