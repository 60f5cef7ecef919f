"""Latches, which keep a commit from changing a buffer while a reader is running on it.

A reader that can overlay before-images *parks* whenever it waits, and commits then pass it. Any other reader
holds commits up. While it does, readers of a shorter class pass those commits, and the others queue behind
them. So a short read waits only for short work, and the longest class that a commit waits for only falls.

Readers and commits each take all their names at once, and so never wait while they hold a latch.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorsift_kernels import counters
from tensorsift_kernels.view import Buffer, View
from tensorsift_server.device.scheduler import EXPRESS
from tensorsift_server.ir.before_images import BeforeImages


class _State(enum.Enum):
    PARKED = enum.auto()
    #: For an earlier commit. Later ones wait for the reader, as if it were running.
    WAITING = enum.auto()
    RUNNING = enum.auto()


class Reader:
    """One call's snapshot of some names, until `close`. It is the `Latch` of the call's jobs."""

    __slots__ = ("images", "job_class", "latches", "may_park", "names", "on_wanted", "state", "views")

    def __init__(self, latches: Latches, names: Set[str]) -> None:
        self.names = names
        #: The snapshot, once the call has taken it.
        self.views: Mapping[str, View] = {}
        #: For each of those buffers that has changed since.
        self.images: dict[Buffer, BeforeImages] = {}
        #: Whether all that the call has left to do can overlay images. Its job sets this as it goes.
        self.may_park = False
        self.state, self.job_class = _State.PARKED, EXPRESS
        self.on_wanted: Callable[[], None] | None = None
        self.latches = latches

    @property
    def is_parked(self) -> bool:
        return self.state is _State.PARKED

    @property
    def is_wanted(self) -> bool:
        return self.latches.is_wanted(self)

    def notify(self, on_wanted: Callable[[], None] | None) -> None:
        self.on_wanted = on_wanted

    def suspend(self, job_class: int) -> None:
        if self.may_park:
            self.park()
        elif job_class > self.job_class:
            self.latches.raise_class(self, job_class)

    def try_resume(self, job_class: int) -> bool:
        return self.latches.try_resume([self], job_class)

    async def resume(self, job_class: int) -> None:
        if self.state is _State.PARKED or job_class > self.job_class:
            await self.latches.resume([self], job_class)

    def park(self) -> None:
        self.latches.park(self)

    def close(self) -> None:
        self.latches.park(self)
        self.latches.readers.discard(self)
        self.views = {}
        self.images.clear()


class ReaderGroup:
    """The `Latch` of a job that reads for several calls."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = readers

    @property
    def is_wanted(self) -> bool:
        return any(reader.is_wanted for reader in self._readers)

    def notify(self, on_wanted: Callable[[], None] | None) -> None:
        for reader in self._readers:
            reader.notify(on_wanted)

    def suspend(self, job_class: int) -> None:
        for reader in self._readers:
            reader.suspend(job_class)

    def try_resume(self, job_class: int) -> bool:
        return not self._readers or self._readers[0].latches.try_resume(self._readers, job_class)

    async def resume(self, job_class: int) -> None:
        if self._readers:
            await self._readers[0].latches.resume(self._readers, job_class)


@dataclass(eq=False)
class _Commit:
    """A commit's claim on its names. It has them once no reader is in its way."""

    names: Set[str]
    blockers: set[Reader]
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    holders: int = 0

    def stops(self, reader: Reader, job_class: int) -> bool:
        """Whether the reader must wait for it, to run for as long as a job of that class."""
        return not self.names.isdisjoint(reader.names) and all(
            blocker.job_class <= job_class for blocker in self.blockers if blocker is not reader
        )


class _Waiter(NamedTuple):
    readers: list[Reader]
    #: The commits that came before it.
    ahead: list[_Commit]
    turn: asyncio.Future[None]


class Latches:
    """Every open reader, and the commits that wait for them. Not thread-safe: use it from the event loop."""

    def __init__(self) -> None:
        self.readers: set[Reader] = set()
        self._commits: list[_Commit] = []
        self._waiters: list[_Waiter] = []
        #: Keeps `try_resume` from running a reader that a new commit has just found parked.
        self._lock = threading.Lock()

    async def open(self, names: Set[str], job_class: int = EXPRESS) -> Reader:
        """A running reader. Entries that its call looks up without an await in between are one snapshot."""
        self.readers.add(reader := Reader(self, names))
        if not self._commits:
            reader.state, reader.job_class = _State.RUNNING, job_class
            return reader
        try:
            await self.resume([reader], job_class)
        except BaseException:
            reader.close()
            raise
        return reader

    def open_parked(self, views: Mapping[str, View], source: Reader | None = None) -> Reader:
        """A parked reader of views from the snapshot of `source`, or else of the current versions."""
        self.readers.add(reader := Reader(self, frozenset(views)))
        reader.views = views
        if source and source.images:
            reader.images.update(
                (v.buffer, source.images[v.buffer]) for v in views.values() if v.buffer in source.images
            )
        return reader

    def readers_of(self, name: str, buffer: Buffer) -> Iterator[Reader]:
        """The readers whose snapshot has this buffer for the name."""
        return (r for r in self.readers if (view := r.views.get(name)) and view.buffer is buffer)

    def may_continue(self, reader: Reader, job_class: int) -> bool:
        """Let a new reader run for as long as a job of that class, unless it should wait for a commit."""
        if job_class > reader.job_class:
            if any(commit.stops(reader, job_class) for commit in self._commits):
                return False
            self.raise_class(reader, job_class)
        return True

    def is_wanted(self, reader: Reader) -> bool:
        return any(reader in commit.blockers for commit in self._commits.copy())

    def is_claimed(self, names: Set[str]) -> bool:
        """Whether a commit has, or waits for, any of these names."""
        return bool(self._commits) and any(not commit.names.isdisjoint(names) for commit in self._commits)

    def is_exclusive(self, name: str) -> bool:
        return any(name in commit.names and not commit.blockers for commit in self._commits)

    def raise_class(self, reader: Reader, job_class: int) -> None:
        reader.job_class = job_class
        self._wake()

    def park(self, reader: Reader) -> None:
        reader.state = _State.PARKED
        for commit in self._commits:
            commit.blockers.discard(reader)
            if not commit.blockers:
                commit.granted.set()

    def try_resume(self, readers: Sequence[Reader], job_class: int) -> bool:
        """Let these readers run, if there is no commit to consider. Any thread may call this."""
        with self._lock:
            if self._commits:
                return False
            for reader in readers:
                reader.job_class = job_class if reader.is_parked else max(job_class, reader.job_class)
                reader.state = _State.RUNNING
        return True

    async def resume(self, readers: Sequence[Reader], job_class: int) -> None:
        """Let these readers run together. Parked ones wait for the commits that they may not pass."""
        parked = []
        for reader in readers:
            if reader.is_parked:
                reader.state, reader.job_class = _State.WAITING, job_class
                parked.append(reader)
            elif job_class > reader.job_class:
                self.raise_class(reader, job_class)
        if self._try_admit(parked, self._commits):
            return
        waiter = _Waiter(parked, self._commits.copy(), asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        try:
            await waiter.turn
        except asyncio.CancelledError:
            for reader in parked:
                self.park(reader)
            raise

    @contextlib.asynccontextmanager
    async def exclusive(self, names: Iterable[str]) -> AsyncIterator[None]:
        """Wait until no reader of these names is running, and let none run until the block ends.

        The caller has the names' locks. Inside the block, it may claim some of them again.
        """
        wanted = frozenset(names)
        commit = next((commit for commit in self._commits if wanted and wanted <= commit.names), None)
        if not commit:
            with self._lock:
                blockers = {r for r in self.readers if not r.is_parked and not wanted.isdisjoint(r.names)}
                self._commits.append(commit := _Commit(wanted, blockers))
        commit.holders += 1
        try:
            if commit.blockers:
                for reader in commit.blockers:
                    if reader.on_wanted:
                        reader.on_wanted()
                await commit.granted.wait()
            yield
        finally:
            commit.holders -= 1
            if not commit.holders:
                self._commits.remove(commit)
                self._wake()

    def _try_admit(self, readers: list[Reader], ahead: list[_Commit]) -> bool:
        if any(commit.stops(reader, reader.job_class) for commit in ahead for reader in readers):
            return False
        for reader in readers:
            reader.state = _State.RUNNING
            for commit in ahead:
                if not commit.names.isdisjoint(reader.names):
                    counters.count("latch.passed_commit")
                    commit.blockers.add(reader)
        return True

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if waiter.turn.cancelled():
                continue
            if self._try_admit(waiter.readers, [commit for commit in waiter.ahead if commit.holders]):
                waiter.turn.set_result(None)
            else:
                self._waiters.append(waiter)
