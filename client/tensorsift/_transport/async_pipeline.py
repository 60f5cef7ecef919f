"""What the asyncio pipelines share: awaiting a call, and queueing messages."""

from __future__ import annotations

import abc
import asyncio

from tensorsift._actions import Pipelined, Reply
from tensorsift._errors import Error
from tensorsift._shared.status import timed_out
from tensorsift._transport.loan import Loan
from tensorsift._transport.pipeline import Pipeline


class AsyncPipeline(Pipeline):
    """Not thread-safe: use it from the event loop that made it."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self.loop = asyncio.get_running_loop()

    async def call(self, action: Pipelined, loan: Loan | None = None) -> Reply:
        future: asyncio.Future[Reply | Error] = self.loop.create_future()
        tag, raw = self.add(action, future, loan)
        self._queue(raw)
        timer = (
            None if action.timeout is None else self.loop.call_later(action.timeout, self._time_out, future)
        )
        try:
            outcome = await future
        finally:
            if timer:
                timer.cancel()
            if tag in self.waiting:
                self._queue(self.give_up(tag))
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    @abc.abstractmethod
    def _queue(self, raw: bytes) -> None:
        """Send a message soon, with any others of this turn of the event loop."""

    def _time_out(self, future: asyncio.Future[Reply | Error]) -> None:
        self._deliver(future, timed_out(self.address))

    def _deliver(self, waiter: asyncio.Future[Reply | Error], outcome: Reply | Error) -> None:
        if not waiter.done():
            waiter.set_result(outcome)
