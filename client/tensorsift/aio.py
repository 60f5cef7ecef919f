"""The asyncio client, which has the methods of `tensorsift.Client` as coroutines."""

from __future__ import annotations

import asyncio
import builtins
import os
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeVar

import grpc

from tensorsift import _table_calls as table_calls
from tensorsift._actions import Action, Pause, Pipelined, Stream, Unary
from tensorsift._arguments import Ttl, check_name
from tensorsift._calls import Call, write_options
from tensorsift._channel import DEFAULT_ADDRESS, NO_NAMES, BaseClient, Tls, closed_error
from tensorsift._columns import TableData
from tensorsift._errors import Error, Misuse
from tensorsift._forks import FORK_GUARD
from tensorsift._program import BULK_BYTES
from tensorsift._reports import Explanation, ServerInfo
from tensorsift._shared.dtypes import Array
from tensorsift._shared.status import from_rpc
from tensorsift._tables import AsyncTable as Table
from tensorsift._transport.grpc_async import AsyncGrpc
from tensorsift._transport.local_async import AsyncLocal
from tensorsift._values import Handle, Operand

__all__ = ["Client", "Table", "connect"]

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

    _grpc_connection, _local_connection = AsyncGrpc, AsyncLocal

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
        delete: Iterable[str] = NO_NAMES,
        etags: Mapping[str, str] | None = None,
        ttl: Ttl = None,
        overwrite: bool = True,
        device: str | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        pipeline = self._direct
        is_plain = store is None and etags is None and delete is NO_NAMES and device is None
        is_plain = is_plain and ttl is None and overwrite and request_id is None
        if (
            is_plain
            and pipeline
            and pipeline.is_open
            and pipeline.loop is asyncio.get_running_loop()
            and (action := self._calls.small_read(outputs, timeout))
        ):
            began = time.monotonic()
            try:
                return self._calls.finish_read(outputs, action, (await pipeline.call(action))[1])
            except Error as error:
                call = self._calls.retry_read(outputs, action, error, began)
        else:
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

    async def create_table(
        self,
        name: str,
        data: TableData,
        *,
        key: str,
        sharded: bool = False,
        device: str | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Table:
        call = table_calls.create(self._calls, name, data, key, sharded, device, request_id, timeout)
        return Table(self, await self._drive(call))

    async def table(self, name: str, *, timeout: float | None = None) -> Table:
        return Table(self, await self._drive(table_calls.describe(self._calls, name, timeout)))

    async def list_tables(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[str]:
        return await self._drive(table_calls.list_names(self._calls, prefix, timeout))

    async def drop_table(
        self, name: str, *, request_id: str | None = None, timeout: float | None = None
    ) -> None:
        await self._drive(table_calls.drop(self._calls, name, request_id, timeout))

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        return await self._drive(self._calls.info(timeout))

    async def close(self) -> None:
        for connection in self._detach((os.getpid(), asyncio.get_running_loop())):
            await connection.close()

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

    async def _perform(self, action: Action) -> Any:
        if isinstance(action, Pause):
            return await asyncio.sleep(action.seconds)
        owner = os.getpid(), asyncio.get_running_loop()
        if owner not in self._pools:  # The connections of an event loop that has closed would stay open.
            self._pools = {key: pool for key, pool in self._pools.items() if not key[1].is_closed()}
        pool = self._connection_pool(owner)
        error, attempt = None, object()
        is_bulk = isinstance(action, Stream) or (
            isinstance(action, Unary) and len(action.request) > BULK_BYTES
        )
        connection, started = pool.acquire(attempt, is_bulk, action.is_write), time.monotonic()
        try:
            if isinstance(action, Pipelined):
                return await self._pipeline_of(connection).call(action)
            return await (
                connection.stream(action) if isinstance(action, Stream) else connection.unary(action)
            )
        except Error as failure:
            error = failure
            raise
        except grpc.RpcError as failure:
            raise (error := from_rpc(failure, connection.address)) from failure
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._closed and task and not task.cancelling():  # Closing a channel cancels its calls.
                raise Error("CANCELLED", closed_error().message) from None
            raise
        finally:
            FORK_GUARD.leave(attempt)
            if pool.release(connection, started, error):
                await connection.close()
