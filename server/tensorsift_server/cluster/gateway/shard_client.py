"""The gateway's side of one shard: whether it can be called, and bringing it back when it cannot."""

from __future__ import annotations

import asyncio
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
#: A shard that works answers a ping well within this, however busy its kernels are.
SILENCE_SECONDS = 0.5
POLL_SECONDS = 0.1
STATUS_SECONDS = 2.0


class ShardClient:
    """Every message names a *session*, which ends when a message may have been lost.

    A new session starts by telling the shard which version of each part it should hold. That settles the
    writes that it had prepared, so neither side needs any other kind of recovery.
    """

    def __init__(
        self, number: int, transport: Transport, wanted: Callable[[int], dict[str, str | None]]
    ) -> None:
        self.number = number
        #: Zero while the shard cannot be called.
        self.session = 0
        #: Why not.
        self.fault = Error("SHARD_UNAVAILABLE", "it is starting")
        #: Whether its device has failed in this session.
        self.has_failed_device = False
        #: One for each write that the shard may have prepared, done once the gateway has decided it.
        self.undecided: set[asyncio.Future[None]] = set()
        self._transport = transport
        self._wanted = wanted
        self._stale = asyncio.Event()
        self._pinged: float | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self) -> None:
        self.spawn(self._keep())

    async def stop(self) -> None:
        self.session = 0
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        """Run `work` to its end, whether or not anybody waits for it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def send(self, session: int, method: str, *arguments: Any) -> Any:
        if not session or session != self.session:
            raise self.unavailable()
        try:
            answer = await self._transport.send(session, method, *arguments)
        except Unavailable as error:
            self.end(session, error)
            raise self.unavailable() from None
        if isinstance(answer, Error):
            self.has_failed_device |= answer.reason == "DEVICE_LOST"
            if answer.reason == "SESSION_ENDED":
                self.end(session, answer)
                raise self.unavailable()
            raise answer
        return answer

    async def await_reply(self, answer: asyncio.Task[_Result], deadline: float) -> _Result:
        """Wait for `answer`, which is never cancelled.

        Ray takes many seconds to notice a dead node. So that the caller hears of it in time, a slow answer
        is followed by a ping, and the wait ends once that has been ignored for longer than the time left.
        """
        while not answer.done():
            if self._pinged is not None:
                now = time.monotonic()
                if now - self._pinged > max(SILENCE_SECONDS, deadline - now):
                    raise Unavailable("SHARD_UNAVAILABLE", f"shard {self.number} is not answering; try again")
            await asyncio.wait([answer], timeout=POLL_SECONDS)
            if not answer.done() and self._pinged is None:
                self._pinged = time.monotonic()
                self.spawn(self._ping())
        return answer.result()

    def end(self, session: int, cause: Error) -> None:
        """End `session`, if it is still the current one, so that the shard is put right."""
        if session and session == self.session:
            log.warning("shard %d is lost: %s", self.number, cause)
            self.session, self.fault = 0, cause
            self._stale.set()

    def refresh(self, cause: Error) -> None:
        """Tell the shard afresh what it should hold, even if it is being told now."""
        self.end(self.session, cause)
        self._stale.set()

    async def described(self) -> service_pb2.DeviceInfo:
        try:
            asked = self.spawn(self.send(self.session, "status"))
            info = service_pb2.DeviceInfo(**await self.await_reply(asked, time.monotonic() + STATUS_SECONDS))
        except Error as error:
            info = service_pb2.DeviceInfo(fault=error.message)
        info.name = f"shard {self.number}"
        return info

    def unavailable(self) -> Unavailable:
        return Unavailable("SHARD_UNAVAILABLE", f"shard {self.number} is unavailable: {self.fault}")

    async def _keep(self) -> None:
        for session in itertools.count(1):
            if self.undecided:
                await asyncio.wait(self.undecided)
            self._stale.clear()
            try:
                where = await self._transport.send(session, "attach", self._wanted(self.number))
            except Unavailable as error:
                where = error
            if isinstance(where, Error):
                if where.message != self.fault.message:
                    log.warning("waiting for shard %d: %s", self.number, where)
                self.fault = where
                await asyncio.sleep(RETRY_SECONDS)
            elif not self._stale.is_set():
                log.info("shard %d is ready: %s", self.number, where)
                self.session, self.has_failed_device = session, False
                self.spawn(self.send(session, "watch"))  # It fails when the shard dies.
                await self._stale.wait()

    async def _ping(self) -> None:
        try:
            await self.send(self.session, "status")
        finally:
            self._pinged = None

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not isinstance(failure := task.exception(), Error | None):
            log.error("a message to shard %d failed", self.number, exc_info=failure)
