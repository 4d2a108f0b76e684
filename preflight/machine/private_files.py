"""Creates folders and files that only their owner can open, whatever the umask.

Anyone who can open a file can also lock it, and so block its owner.
"""

import os
from pathlib import Path


def make_private_folder(path: Path) -> None:
    """Create a folder and its missing parents. One that exists keeps its mode."""
    if not path.parent.exists():
        make_private_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def open_private(path: str | Path, flags: int = os.O_RDWR | os.O_CREAT) -> int:
    """Open a file, creating it with mode 0600. It can be passed to `open` as `opener`."""
    return os.open(path, flags, 0o600)
