"""The gateway's client of one shard: sessions, failure detection and recovery."""

from __future__ import annotations

import asyncio
import copy
import itertools
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from tensorsift import Error, Unavailable
from tensorsift.v1 import service_pb2
from tensorsift_server.cluster.protocol import Transport

_Result = TypeVar("_Result")
log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
#: A healthy shard answers a ping well within this time, however busy its kernels are.
SILENCE_SECONDS = 0.5
POLL_SECONDS = 0.1
STATUS_SECONDS = 2.0


class ShardClient:
    """Sends messages to one shard, and attaches it again after any failure.

    Every message names a *session*, which ends when a message may have been lost. A new session starts with
    `attach`, which tells the shard which version of each part it should hold. The shard commits or aborts its
    prepared transactions to match, so neither side needs any other kind of recovery.
    """

    def __init__(
        self, number: int, transport: Transport, expected_parts: Callable[[int], dict[str, str | None]]
    ) -> None:
        self.number = number
        #: The current session, or 0 while the shard cannot be called.
        self.session = 0
        #: Why the shard cannot be called, while `session` is 0.
        self.fault = Error("SHARD_UNAVAILABLE", "it is starting")
        #: Whether the shard's device has failed in this session.
        self.has_failed_device = False
        #: A future for each write that the shard may have prepared, done once the gateway has decided it.
        self.undecided: set[asyncio.Future[None]] = set()
        self._transport = transport
        self._expected_parts = expected_parts
        self._needs_attach = asyncio.Event()
        self._ping_sent_at: float | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self) -> None:
        self.spawn(self._keep_attached())

    async def stop(self) -> None:
        self.session = 0
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        """Run `work` as a task that finishes even if nobody awaits it. Only `stop` cancels it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    async def send(self, session: int, method: str, *arguments: Any) -> Any:
        """Send a message in `session`, and return the reply. Raises `Unavailable` if the session is over."""
        if not session or session != self.session:
            raise self.unavailable()
        try:
            reply = await self._transport.send(session, method, *arguments)
        except Unavailable as error:
            self.end_session(session, error)
            raise self.unavailable() from None
        if isinstance(reply, Error):
            self.has_failed_device |= reply.reason == "DEVICE_LOST"
            if reply.reason == "SESSION_ENDED":
                self.end_session(session, reply)
                raise self.unavailable()
            raise copy.copy(reply)  # The error itself would be in a cycle with this frame's arrays.
        return reply

    async def await_reply(self, reply: asyncio.Task[_Result], deadline: float) -> _Result:
        """Wait for `reply`, without ever cancelling it. Raises `Unavailable` if the shard falls silent.

        Ray takes many seconds to notice a dead node. To tell the caller in time, a slow reply is followed by
        a ping, and the wait ends once the ping has gone unanswered for longer than the time that is left.
        """
        while not reply.done():
            if self._ping_sent_at is not None:
                now = time.monotonic()
                if now - self._ping_sent_at > max(SILENCE_SECONDS, deadline - now):
                    raise Unavailable("SHARD_UNAVAILABLE", f"shard {self.number} is not answering; try again")
            await asyncio.wait([reply], timeout=POLL_SECONDS)
            if not reply.done() and self._ping_sent_at is None:
                self._ping_sent_at = time.monotonic()
                self.spawn(self._ping())
        if isinstance(error := reply.exception(), Error):
            raise copy.copy(error)  # The task's own would be in a cycle with its waiters' frames.
        return reply.result()

    def end_session(self, session: int, cause: Error) -> None:
        """End `session` if it is still the current one, so that the shard is attached again."""
        if session and session == self.session:
            log.warning("shard %d is lost: %s", self.number, cause)
            self.session, self.fault = 0, cause
            self._needs_attach.set()

    def reattach(self, cause: Error) -> None:
        """Attach the shard again, even if an `attach` is in flight, whose parts may be out of date."""
        self.end_session(self.session, cause)
        self._needs_attach.set()

    async def device_info(self) -> service_pb2.DeviceInfo:
        """The shard's memory and device, or the reason why it cannot be reached."""
        try:
            status = self.spawn(self.send(self.session, "status"))
            info = service_pb2.DeviceInfo(**await self.await_reply(status, time.monotonic() + STATUS_SECONDS))
        except Error as error:
            info = service_pb2.DeviceInfo(fault=error.message)
        info.name = f"shard {self.number}"
        return info

    def unavailable(self) -> Unavailable:
        return Unavailable("SHARD_UNAVAILABLE", f"shard {self.number} is unavailable: {self.fault}")

    async def _keep_attached(self) -> None:
        """Start a session, and another whenever it ends.

        `attach` aborts any prepared write that the gateway has not committed, so undecided writes are awaited
        first.
        """
        for session in itertools.count(1):
            if self.undecided:
                await asyncio.wait(self.undecided)
            self._needs_attach.clear()
            try:
                location = await self._transport.send(session, "attach", self._expected_parts(self.number))
            except Unavailable as error:
                location = error
            if isinstance(location, Error):
                if location.message != self.fault.message:
                    log.warning("waiting for shard %d: %s", self.number, location)
                self.fault = location
                await asyncio.sleep(RETRY_SECONDS)
            elif not self._needs_attach.is_set():
                log.info("shard %d is ready: %s", self.number, location)
                self.session, self.has_failed_device = session, False
                self.spawn(self.send(session, "watch"))  # A long poll, which fails when the shard dies.
                await self._needs_attach.wait()

    async def _ping(self) -> None:
        try:
            await self.send(self.session, "status")
        finally:
            self._ping_sent_at = None

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not isinstance(failure := task.exception(), Error | None):
            log.error("a message to shard %d failed", self.number, exc_info=failure)
