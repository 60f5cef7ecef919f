"""An asyncio connection to a local socket, and its pipeline."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from tensorsift._actions import Pipelined, Reply, Stream, Unary
from tensorsift._errors import Error
from tensorsift._shared import frames
from tensorsift._shared.status import connection_lost, timed_out
from tensorsift._transport.async_pipeline import AsyncPipeline
from tensorsift._transport.loan import Loan
from tensorsift._transport.local_socket import (
    RECEIVE_BYTES,
    LocalConnection,
    LocalPipeline,
    framed,
    status_error,
)
from tensorsift._transport.pipeline import BATCH_CALLS, Pipeline

QUICK_BYTES = 2 << 20  # Copying or allocating more than this would hold up the event loop.


class AsyncLocal(LocalConnection):
    async def unary(self, action: Unary) -> bytes:
        replies: list[bytes] = []
        await self._call(action.method, [action.request], replies.append, action.timeout)
        return replies[0]

    async def stream(self, action: Stream) -> None:
        await self._call(action.method, action.messages, action.feed, action.timeout)

    async def close(self) -> None:
        self._close()

    def _open_pipeline(self) -> Pipeline:
        return _SocketPipeline(self)

    async def _call(
        self, method: str, messages: Iterable[bytes], feed: Callable[[bytes], None], timeout: float | None
    ) -> None:
        loop, reader = asyncio.get_running_loop(), frames.FrameReader()
        try:
            with self._calling(method, timeout) as sock:
                async with asyncio.timeout(timeout):
                    with contextlib.suppress(ConnectionError):  # The server's last frame says why.
                        for raw in framed(messages):
                            await loop.sock_sendall(sock, raw)
                            await asyncio.sleep(0)
                    while data := await loop.sock_recv(sock, RECEIVE_BYTES):
                        for kind, body in reader.feed(data):
                            if kind == frames.MESSAGE:
                                feed(body)
                            elif error := status_error(body, self.address):
                                raise error
                            else:
                                return
                        await asyncio.sleep(0)
        except TimeoutError:
            raise timed_out(self.address) from None
        except ConnectionError:
            pass
        raise connection_lost(self.address)


class _SocketPipeline(AsyncPipeline, LocalPipeline):
    def __init__(self, connection: AsyncLocal) -> None:
        super().__init__(connection.address)
        self._dial(connection)
        self._is_closed = False
        self.loop.add_reader(self._socket.fileno(), self._read)

    async def call(self, action: Pipelined, loan: Loan | None = None) -> Reply:
        if self._needs_loan(action):
            memory, nbytes = self._memory, action.output_bytes
            is_quick = nbytes <= QUICK_BYTES or not memory or memory.has_kept(nbytes)
            if is_quick and action.program.input_bytes <= QUICK_BYTES:
                loan = Loan(memory, action)
            else:
                loan = await asyncio.to_thread(Loan, memory, action)
        return await super().call(action, loan)

    def close(self, error: Error | None) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.loop.remove_reader(self._socket.fileno())
            self.loop.remove_writer(self._socket.fileno())
        super().close(error)

    def _queue(self, raw: bytes) -> None:
        self._outbox.append(raw)
        if len(self._outbox) == BATCH_CALLS or len(self.waiting) == 1:
            self._send()
        elif len(self._outbox) == 1:
            self.loop.call_soon(self._send)

    def _send(self) -> None:
        if self._outbox and not self._is_closed:
            is_blocked = bool(self._unsent)
            self._frame(self._outbox)
            if not is_blocked and not self._write():
                self.loop.add_writer(self._socket.fileno(), self._resume_sending)

    def _resume_sending(self) -> None:
        if self._write():
            self.loop.remove_writer(self._socket.fileno())
