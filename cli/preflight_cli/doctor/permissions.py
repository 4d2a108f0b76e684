"""Works out from the modes of files what another user, such as SlurmUser, may do with them."""

import os
import pwd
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
