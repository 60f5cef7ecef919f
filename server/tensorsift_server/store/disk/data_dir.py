"""The data folder: its lock, its format version, and every file in it except SQLite's."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from tensorsift import FailedPrecondition
from tensorsift_server.store.disk.errors import Corruption, folder_damaged
from tensorsift_server.store.disk.records import with_checksum, without_checksum

FORMAT = 3
#: Disk space that is released to record deletes on a full disk: enough to copy a full log into the database.
RESERVE_BYTES = 8 << 20
PAGE_BYTES = 4096
_FORMAT_LINE = re.compile(rb"tensorsift data folder, format (\d+)\r?\n")
_FILE_NAME = re.compile("[0-9a-f]{32}")
#: The names of everything that a server keeps directly in its folder.
_OWN_NAME = re.compile(r"format(\.new)?|catalogue\.db(-\w+)?|commits|reserve|probe|lock|tensors|shards")


class DataDir:
    """A data folder, locked from construction until `close` or the end of the process. Its methods block."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.database_file = path / "catalogue.db"
        self.commits_file = path / "commits"
        self._tensors, self._reserve = path / "tensors", path / "reserve"
        self._lock_file = path / "lock"
        self._reserved = self._remove_lock_file = False
        self._commits_fd: int | None = None
        make_folder(path)
        self._locks = contextlib.ExitStack()
        try:
            self._take_locks()
            self._format = self._read_format()
        except BaseException:
            self.close()
            raise
        self.is_new = not self._format

    def begin_writing(self) -> None:
        """Make the server's files private, those that SQLite will add too. Call it after checking for damage.

        The folder itself keeps its mode if it holds anything else, as /tmp does.
        """
        if self.is_new:  # SQLite gives its log the database's mode.
            os.close(open_private(self.database_file, os.O_WRONLY | os.O_CREAT))
        entries = [entry for entry in self.path.iterdir() if entry.name != "lost+found"]
        own = [entry for entry in entries if _OWN_NAME.fullmatch(entry.name)]
        for path in (*own, *self._tensors.glob("*"), *[self.path] * (own == entries)):
            with contextlib.suppress(PermissionError):  # Another user may own it, as a volume's root.
                if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
                    path.chmod(mode & ~0o077)

    def finish_opening(self) -> None:
        """Create the remaining files, once the database is on disk.

        `format` is written last, so that an interrupted first start leaves a folder that still counts as new.
        A folder of any earlier format is valid in this one, so replacing `format` is the whole migration.
        """
        self._tensors.mkdir(0o700, exist_ok=True)
        self._commits_fd = open_private(self.commits_file, os.O_WRONLY | os.O_CREAT)
        _sync(self.path)
        if self._format < FORMAT:
            with open(temporary := self.path / "format.new", "wb", opener=open_private) as file:
                file.write(b"tensorsift data folder, format %d\n" % FORMAT)
            _sync(temporary)
            temporary.rename(self.path / "format")
            _sync(self.path)
        self._remove_lock_file = False

    def close(self) -> None:
        if self._commits_fd is not None:
            os.close(self._commits_fd)
        if self._remove_lock_file:  # A folder that could not be opened is left as it was.
            with contextlib.suppress(OSError):
                self._lock_file.unlink()
        self._locks.close()

    # Segment files

    def new_file(self) -> Path:
        return self._tensors / secrets.token_hex(16)

    def file(self, name: object) -> Path:
        if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
            raise Corruption("the catalogue has lost the name of its file")
        return self._tensors / name

    def file_names(self) -> set[str]:
        return {path.name for path in self._tensors.glob("*") if _FILE_NAME.fullmatch(path.name)}

    def sync_file_names(self) -> None:
        _sync(self._tensors)

    def remove(self, names: Iterable[object]) -> None:
        """Delete segment files, ignoring failures: the next start removes any orphans."""
        for name in names:
            with contextlib.suppress(OSError, Corruption):
                self.file(name).unlink()

    # A count of commits, kept outside SQLite because SQLite mistakes a damaged log for a shorter one.

    def write_commit_count(self, count: int) -> None:
        """Call it after the commit's sync. The count is not synced, so it may lag, but is never ahead."""
        if self._commits_fd is not None:
            os.pwrite(self._commits_fd, with_checksum(count.to_bytes(8, "little")), 0)

    def read_commit_count(self) -> int:
        try:
            return int.from_bytes(without_checksum(self.commits_file.read_bytes()), "little")
        except (FileNotFoundError, Corruption):
            return 0

    # Disk space

    def check_room(self, nbytes: int) -> None:
        if shutil.disk_usage(self.path).free < nbytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def probe_log_growth(self) -> None:
        """Raise the error, if any, that stops the log from growing. To SQLite, a quota is an I/O error."""
        probe = self.path / "probe"
        try:
            with open(probe, "wb", buffering=0, opener=open_private) as file:
                file.seek(max(path.stat().st_size for path in self.path.glob("catalogue.db*")))
                file.write(bytes(PAGE_BYTES))
                file.write(bytes(PAGE_BYTES))  # The first write may have been partial, without an error.
        finally:
            probe.unlink(missing_ok=True)

    def take_reserve(self) -> None:
        if self._reserved:
            return
        try:
            with open(self._reserve, "ab", opener=open_private) as file:
                if hasattr(os, "posix_fallocate"):  # macOS has none.
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
        except OSError:
            self.release_reserve()
            raise
        self._reserved = True

    def release_reserve(self) -> None:
        self._reserved = False
        with contextlib.suppress(OSError):
            self._reserve.unlink()

    def _take_locks(self) -> None:
        """Lock both the directory and the file `lock`.

        NFS shares only the locks of regular files, and a server of format 1 locks only the directory.
        """
        in_use = FailedPrecondition(
            "FOLDER_IN_USE",
            f"another server is using {self.path}; stop it, or give this one a folder of its own",
        )
        existed = self._lock_file.exists()
        for path, flags in (self.path, os.O_RDONLY), (self._lock_file, os.O_RDWR | os.O_CREAT):
            self._locks.callback(os.close, descriptor := open_private(path, flags))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise in_use from None
        if not os.path.samestat(os.fstat(descriptor), self._lock_file.stat()):  # Its last holder unlinked it.
            raise in_use
        self._remove_lock_file = not existed

    def _read_format(self) -> int:
        """The folder's format version, or 0 if the folder is new."""
        try:
            line = _FORMAT_LINE.match((self.path / "format").read_bytes())
        except FileNotFoundError:
            if self.file_names() or self.read_commit_count():
                raise folder_damaged(self.path, "its file `format` is missing") from None
            return 0
        if not line or not int(line[1]):
            raise folder_damaged(self.path, "its file `format` names no format")
        if int(line[1]) > FORMAT:
            raise FailedPrecondition(
                "NEWER_FORMAT",
                f"{self.path} has format {int(line[1])}, and this release reads up to format {FORMAT}; "
                "upgrade tensorsift. The folder was left as it is",
            )
        return int(line[1])


def open_private(path: str | Path, flags: int) -> int:
    """An opener whose new files only their owner can read."""
    return os.open(path, flags, 0o600)


def make_folder(path: Path) -> None:
    """Create a folder durably, and private to its owner, since it holds data that tokens protect."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(0o700, parents=True, exist_ok=True)
    for folder in missing:
        _sync(folder.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
