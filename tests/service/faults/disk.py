"""A simulated disk that fails on demand and loses power.

disk.c traces a server's system calls, and this module replays the trace.
"""

import ctypes
import enum
import mmap
import shutil
import struct
from pathlib import Path

Kind = enum.IntEnum("Kind", "CREATE MKDIR WRITE TRUNCATE ALLOCATE SYNC RENAME UNLINK", start=0)
HEADER = struct.Struct("5q")
SECTOR_BYTES = 512
FOREVER = 1 << 60


class Controls(ctypes.Structure):
    """The counters and settings of disk.c, shared with the server through a mapped file."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("calls", "syncs", "fail_from", "fail_until", "fail_kinds", "error"),
            *("capacity", "error_when_full", "sync_microseconds", "file_sync_microseconds"),
        )
    )


class File:
    """A file's synced bytes, and its changes since.

    `unsynced` has (offset, bytes) for a write, and (size, None) for a truncation.
    """

    def __init__(self, content=b""):
        self.synced, self.unsynced = bytearray(content), []

    def sync(self, failed):
        """After a failed sync, Linux marks the pages clean: they can be read, but are never written."""
        for offset, data in self.unsynced:
            if data is None or not failed:
                _change(self.synced, offset, data)
        self.unsynced = []

    def after_power_loss(self, rng):
        if rng is None or not self.unsynced:
            return self.synced
        content = self.synced.copy()
        for offset, data in self.unsynced:
            if rng.random() < 0.9:  # Keep most writes, so that some commits survive almost whole.
                is_torn = data and rng.random() < 0.05
                end = (offset + rng.integers(len(data))) // SECTOR_BYTES * SECTOR_BYTES if is_torn else None
                _change(content, offset, data[: max(0, end - offset)] if is_torn else data)
        return content


def _change(content, offset, data):
    content.extend(bytes(max(0, offset - len(content))))
    content[offset : None if data is None else offset + len(data)] = data or b""


class Disk:
    """A disk with one data folder, `path`. Directory entries, like bytes, are durable only once synced."""

    def __init__(self, scratch, original=None):
        self.path = scratch.resolve() / "data"
        self.path.mkdir()
        self._trace, controls = scratch / "trace", scratch / "controls"
        self._trace.touch()
        controls.write_bytes(bytes(ctypes.sizeof(Controls)))
        with controls.open("r+b") as file:
            self.controls = Controls.from_buffer(mmap.mmap(file.fileno(), 0))
        self.watch = [str(self.path), str(controls), str(self._trace)]
        #: A `File` for each path, or None for a folder: as programs see them, and as synced to the disk.
        self._seen, self._synced = {}, {}
        self._position = 0
        #: The kinds of the calls that were made to fail.
        self.failed = []
        if original:
            shutil.copytree(original, self.path, dirs_exist_ok=True)
            self._mark_all_synced()

    def fail(self, nth, count, error, kinds=Kind):
        """Skip the next `nth` system calls, then fail those of these kinds among the following `count`."""
        controls = self.controls
        controls.error, controls.fail_kinds = error, sum(1 << kind for kind in kinds)
        controls.fail_from = controls.calls + nth
        controls.fail_until = controls.fail_from + count

    def heal(self):
        """Stop failing calls, and return whether any call reached the range given to `fail`."""
        self.controls.fail_until = 0
        return self.controls.calls > self.controls.fail_from

    def copy_after_power_loss(self, target, rng=None):
        """Copy to `target` what was synced, and with `rng`, a random part of the rest."""
        self._replay()
        entries = dict(self._synced)
        for path in sorted(self._seen.keys() | entries.keys()):
            if rng is not None and rng.random() < 0.5:
                entries.pop(path, None)
                entries.update({path: self._seen[path]} if path in self._seen else {})
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        for path, file in sorted(entries.items()):
            copy = target / path.relative_to(self.path)
            if file is None:
                copy.mkdir()
            elif copy.parent.exists():
                copy.write_bytes(file.after_power_loss(rng))
        return target

    def server_ended(self):
        """Replay and empty the trace, since a killed server may have left a partial last entry."""
        self._replay()
        self._trace.write_bytes(b"")
        self._position = 0

    def lose_power(self, rng=None):
        """Replace the folder by what a power loss would leave. The server must have ended."""
        self.copy_after_power_loss(self.path, rng)
        self._mark_all_synced()

    def _mark_all_synced(self):
        self._seen = {
            entry: File(entry.read_bytes()) if entry.is_file() else None for entry in self.path.rglob("*")
        }
        self._synced = dict(self._seen)

    def _replay(self):
        with self._trace.open("rb") as trace:
            trace.seek(self._position)
            while len(header := trace.read(HEADER.size)) == HEADER.size:
                kind, error, offset, path_size, size = HEADER.unpack(header)
                path, data = trace.read(path_size), trace.read(size)
                if len(path) + len(data) < path_size + size:
                    break
                self._position = trace.tell()
                self.failed += [Kind(kind)] if error else []
                self._apply(kind, error, Path(path.decode()), offset, data)

    def _apply(self, kind, error, path, offset, data):
        file = self._seen.get(path)
        if kind == Kind.SYNC and file:
            file.sync(error)
        elif error:
            return
        elif kind == Kind.SYNC:
            self._synced = {entry: kept for entry, kept in self._synced.items() if entry.parent != path}
            self._synced |= {entry: kept for entry, kept in self._seen.items() if entry.parent == path}
        elif kind in (Kind.CREATE, Kind.MKDIR):
            self._seen[path] = File() if kind == Kind.CREATE else None
        elif kind in (Kind.WRITE, Kind.TRUNCATE) and file:
            file.unsynced.append((offset, data if kind == Kind.WRITE else None))
        elif kind == Kind.RENAME:
            self._seen[Path(data.decode())] = self._seen.pop(path)
        elif kind == Kind.UNLINK:
            self._seen.pop(path, None)
