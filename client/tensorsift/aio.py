"""The asyncio client, which has the methods of `tensorsift.Client` as coroutines."""

from __future__ import annotations

import asyncio
import builtins
import os
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeVar

import grpc

from tensorsift._arguments import Ttl, check_name
from tensorsift._calls import Call, Pause, Stream, Unary, write_options
from tensorsift._channel import DEFAULT_ADDRESS, BaseClient, Tls, closed_error
from tensorsift._connections import BULK_BYTES, Connection
from tensorsift._errors import Error, Misuse
from tensorsift._forks import FORK_GUARD
from tensorsift._reports import Explanation, ServerInfo
from tensorsift._shared.dtypes import Array
from tensorsift._shared.status import from_rpc
from tensorsift._values import Handle, Operand

__all__ = ["Client", "connect"]

_Result = TypeVar("_Result")


def connect(
    address: str | Sequence[str] = DEFAULT_ADDRESS,
    *,
    token: str | None = None,
    tls: Tls = None,
    timeout: float | None = None,
) -> Client:
    """Create an asyncio client. The arguments are those of `tensorsift.connect`.

    >>> import asyncio
    >>> async def best(address):
    ...     async with ts.aio.connect(address) as client:
    ...         return await client.run(ts.topk([3, 9, 4], 1))
    >>> asyncio.run(best(c.address))
    (array([9]), array([1]))
    """
    return Client(address, token, tls, timeout)


class Client(BaseClient):
    """An asyncio client, made by `connect`. The tasks of one event loop may share it.

    `tensorsift.Client` documents the methods. `name in client` cannot be awaited, so use `stat` instead.
    """

    _api = grpc.aio

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, self._settings()

    def __contains__(self, name: object) -> NoReturn:
        raise Misuse(
            "BAD_ARGUMENT", "`in` cannot be awaited; use `await client.stat(name)`, and catch NotFound"
        )

    async def run(
        self,
        *outputs: Any,
        store: Mapping[str, Operand] | None = None,
        delete: Iterable[str] = (),
        etags: Mapping[str, str] | None = None,
        ttl: Ttl = None,
        overwrite: bool = True,
        device: str | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        call = self._calls.run(outputs, store, delete, etags, device, timeout, ttl, overwrite, request_id)
        return await self._drive(call)

    async def put(
        self,
        name: str,
        value: Operand,
        *,
        ttl: Ttl = None,
        etag: str | None = None,
        overwrite: bool = True,
        device: str | None = None,
        sharded: bool = False,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Handle:
        write = name, value, write_options(ttl, overwrite, sharded)
        etags = None if etag is None else {check_name(name): etag}
        call = self._calls.put([write], etags, device, request_id, timeout)
        return (await self._drive(call))[0]

    async def get(self, name: str, *, timeout: float | None = None) -> Array:
        array: Array = await self.run(self[name], timeout=timeout)
        return array

    async def stat(self, name: str, *, timeout: float | None = None) -> Handle:
        return await self._drive(self._calls.stat(name, timeout))

    async def list(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[Handle]:
        return await self._drive(self._calls.list_tensors(prefix, timeout))

    async def delete(self, name: str, *, request_id: str | None = None, timeout: float | None = None) -> None:
        await self.run(delete=[name], request_id=request_id, timeout=timeout)

    async def explain(
        self,
        *outputs: Any,
        store: Mapping[str, Operand] | None = None,
        delete: Iterable[str] = (),
        etags: Mapping[str, str] | None = None,
        ttl: Ttl = None,
        overwrite: bool = True,
        device: str | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Explanation:
        call = self._calls.explain(outputs, store, delete, etags, device, timeout, ttl, overwrite, request_id)
        return await self._drive(call)

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        return await self._drive(self._calls.info(timeout))

    async def close(self) -> None:
        for channel in self._detach((os.getpid(), asyncio.get_running_loop())):
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        """Allow `await connect(...)` as well as `connect(...)`."""
        return self.__aenter__().__await__()

    async def _drive(self, call: Call[_Result]) -> _Result:
        """Perform each action that `call` yields, and return its result."""
        resume: Any = call.send
        outcome = None
        while True:
            try:
                action = resume(outcome)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]
            try:
                resume, outcome = call.send, await self._perform(action)
            except Error as error:
                resume, outcome = call.throw, error

    async def _perform(self, action: Unary | Stream | Pause) -> Any:
        if isinstance(action, Pause):
            return await asyncio.sleep(action.seconds)
        pool = self._connection_pool((os.getpid(), asyncio.get_running_loop()))
        error, attempt = None, object()
        is_bulk = isinstance(action, Stream) or len(action.request) > BULK_BYTES
        connection, started = pool.acquire(attempt, is_bulk, action.is_write), time.monotonic()
        try:
            if isinstance(action, Stream):
                return await self._stream(connection, action)
            method = connection.unary[action.method]
            return await method(action.request, timeout=action.timeout, metadata=self._metadata)
        except grpc.RpcError as failure:
            raise (error := from_rpc(failure, connection.address)) from failure
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._closed and task and not task.cancelling():  # Closing a channel cancels its calls.
                raise Error("CANCELLED", closed_error().message) from None
            raise
        finally:
            FORK_GUARD.leave(attempt)
            if channel := pool.release(connection, started, error):
                await channel.close()

    async def _stream(self, connection: Connection, action: Stream) -> None:
        stream = connection.stream(timeout=action.timeout, metadata=self._metadata)
        # A write fails once the server has ended the call, and gRPC then replaces the server's status with
        # INTERNAL. So ask for the status beforehand.
        status = asyncio.gather(stream.code(), stream.trailing_metadata(), stream.details())
        try:
            try:
                for message in action.messages:
                    await stream.write(message)
                await stream.done_writing()
            except (asyncio.InvalidStateError, grpc.RpcError, grpc.aio.InternalError):
                code, trailers, details = await status
                if code is grpc.StatusCode.INTERNAL and not trailers:  # The write's failure arrived first.
                    code, details = grpc.StatusCode.UNAVAILABLE, "the server ended the upload early"
                raise grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, details) from None
            async for reply in stream:
                action.feed(reply)
        finally:
            stream.cancel()
