"""Reads a machine from a tar archive, such as a snapshot.

The archive may come from a stranger, so it is loaded into memory, within limits, and is never
unpacked.
"""

import io
import lzma
import posixpath
import tarfile
import zlib
from pathlib import Path

from preflight.machine.base import ProbeState
from preflight.machine.root_folder import MemoryMachine
from preflight.model.errors import PreflightError
from preflight.model.hostlist import natural_sort_key

MAX_BYTES = 256 << 20
MAX_MEMBERS = 200_000
MAX_PATH_BYTES = 4096  # as in Linux
_STREAM_ERRORS = (EOFError, zlib.error, lzma.LZMAError)
_LONG_HEADERS = (b"L", b"K", b"x", b"X", b"g")  # tarfile reads these into memory in full


class _BoundedTarInfo(tarfile.TarInfo):
    """An archive member that rejects an oversized name before tarfile reads it."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """Check the header. tarfile calls this hook before it reads the member's data."""
        if self.type in _LONG_HEADERS and self.size > MAX_PATH_BYTES:
            raise PreflightError(f"a path in the archive exceeds {MAX_PATH_BYTES:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


class ArchiveMachine(MemoryMachine):
    """A machine whose files are in a tar archive. Given its `content`, the file is not opened."""

    def __init__(
        self, archive: Path, probe_state: ProbeState, content: bytes | None = None
    ) -> None:
        super().__init__(archive.name, probe_state)
        self._files, self._links = {}, {}
        file = None if content is None else io.BytesIO(content)
        try:
            with tarfile.open(archive, fileobj=file, tarinfo=_BoundedTarInfo) as tar:
                self._load(tar)
        except PreflightError as error:
            raise PreflightError(f"{archive}: {error}") from error
        except (tarfile.TarError, KeyError, ValueError, RecursionError, *_STREAM_ERRORS) as error:
            raise PreflightError(f"{archive} is not a snapshot, or is truncated") from error
        except OSError as error:
            raise PreflightError(f"{archive}: {error.strerror or error}") from error

    def _load(self, tar: tarfile.TarFile) -> None:
        folders: dict[str, set[str]] = {"/": set()}
        total_bytes = 0
        for count, member in enumerate(tar):
            total_bytes += member.size + len(member.name) + len(member.linkname)
            if total_bytes > MAX_BYTES or max(count, len(folders)) >= MAX_MEMBERS:
                raise PreflightError("the archive exceeds the limit of 256 MiB or 200,000 files")
            path = posixpath.normpath("/" + member.name.lstrip("/"))
            if member.issym():
                self._links[path] = member.linkname
            elif member.isdir():
                folders.setdefault(path, set())
            elif member.islnk():
                linked = posixpath.normpath("/" + member.linkname.lstrip("/"))
                self._files[path] = self._files[linked]
            elif content := tar.extractfile(member):
                self._files[path] = content.read()
            # List it in its parent folders, which the archive need not contain.
            while path != "/":
                path, name = posixpath.split(path)
                if name in folders.setdefault(path, set()):
                    break
                folders[path].add(name)
                total_bytes += len(path)
        self._folders = {path: sorted(folders[path], key=natural_sort_key) for path in folders}
