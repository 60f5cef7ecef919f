"""The blocking client."""

from __future__ import annotations

import builtins
import contextlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, overload

import grpc

from tensorsift import _table_calls as table_calls
from tensorsift._actions import Action, Pause, Pipelined, Unary
from tensorsift._arguments import Ttl, check_name
from tensorsift._calls import Call, write_options
from tensorsift._channel import DEFAULT_ADDRESS, NO_NAMES, BaseClient, Tls, closed_error
from tensorsift._columns import TableData
from tensorsift._errors import Error, InvalidArgument, NotFound
from tensorsift._forks import FORK_GUARD
from tensorsift._program import BULK_BYTES
from tensorsift._reports import Explanation, ServerInfo
from tensorsift._shared.dtypes import Array
from tensorsift._shared.status import from_rpc
from tensorsift._tables import Table
from tensorsift._transport.grpc_blocking import BlockingGrpc
from tensorsift._transport.local_blocking import BlockingLocal
from tensorsift._values import Handle, Operand, Value

_Result = TypeVar("_Result")


def connect(
    address: str | Sequence[str] = DEFAULT_ADDRESS,
    *,
    token: str | None = None,
    tls: Tls = None,
    timeout: float | None = None,
) -> Client:
    """Create a client of the server at `address`. The client connects on first use, and reconnects as needed.

    Args:
        address: HOST:PORT, `local:PATH` for the socket of a server on this machine, or a list of read-only
            replicas. Reads take turns among the replicas, and writes go to the first.
        token: A bearer token, sent with every call.
        tls: True to trust the system's certificate authorities, or the path of a PEM file of authorities.
            For mutual TLS, the paths (authorities, key, certificate), or `grpc.ssl_channel_credentials(...)`.
        timeout: The default time limit of each call, in seconds, retries included. None sets no limit.
    """
    return Client(address, token, tls, timeout)


class Client(BaseClient):
    """A blocking client, made by `connect` or `local`.

    Threads may share a client, and an unpickled copy opens its own connections. `client[name]` is a stored
    tensor as an operand. A method's `timeout` replaces the client's default, and a failed call raises an
    `Error`.
    """

    _grpc_connection, _local_connection = BlockingGrpc, BlockingLocal

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, self._settings()

    def __contains__(self, name: object) -> bool:
        """Ask the server whether a tensor is stored under this name."""
        try:
            self.stat(name)  # type: ignore[arg-type]
        except (NotFound, InvalidArgument):
            return False
        return True

    @overload
    def run(self, output: Value, /, **options: Any) -> Array: ...
    @overload
    def run(self, *outputs: Any, **options: Any) -> Any: ...
    def run(  # type: ignore[misc]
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
        """Compute `outputs` on the server in one call, and return them as NumPy arrays.

        The arrays come back in the same tuples, lists and dicts as the values. Several outputs give a tuple,
        and none gives None. The call reads one snapshot, and commits all its writes and deletes or none.

        Args:
            store: Values to store, by name.
            delete: Names of stored tensors to delete.
            etags: The etag that each of these names must still have. Otherwise the call raises `Conflict`.
            ttl, overwrite: As for `put`, for every tensor in `store`.
            device: "cpu", "cuda" or "cuda:N". By default the server chooses.
            request_id: As for `put`.

        >>> best, at = ts.topk([0.5, 2.0, 1.0], 2)
        >>> c.run({"at": at}, store={"best": best})
        {'at': array([1, 2])}
        >>> c.get("best")
        array([2., 1.])
        """
        pipeline = self._direct
        is_plain = store is None and etags is None and delete is NO_NAMES and device is None
        is_plain = is_plain and ttl is None and overwrite and request_id is None
        if (
            is_plain
            and pipeline
            and pipeline.is_open
            and (action := self._calls.small_read(outputs, timeout))
        ):
            began = time.monotonic()
            try:
                return self._calls.finish_read(outputs, action, (pipeline.call(action))[1])
            except Error as error:
                call = self._calls.retry_read(outputs, action, error, began)
        else:
            call = self._calls.run(outputs, store, delete, etags, device, timeout, ttl, overwrite, request_id)
        return self._drive(call)

    def put(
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
        """Store an array, or a value computed on the server, under `name`, and return its handle.

        Args:
            ttl: How long to keep the tensor, in seconds or as a timedelta; 0 means no expiry. By default an
                update keeps the name's expiry, and any other write clears it. An update is a write that is
                computed from the name's own value, or that checks its etag.
            etag: Raise `Conflict` unless the name still has this etag.
            overwrite: If false, raise `Conflict` if the name exists.
            device: "cpu", "cuda" or "cuda:N". By default the server chooses.
            sharded: Spread the rows over a cluster's shards. A server with no shards keeps the tensor whole.
            request_id: An idempotency key: within an hour, calls with the same id are applied once. By
                default each call gets a random id, which makes the client's own retries safe.

        >>> c.put("eye", np.eye(2, dtype="float32"), device="cpu")
        <Handle 'eye': float32[2, 2] on cpu>
        """
        write = name, value, write_options(ttl, overwrite, sharded)
        etags = None if etag is None else {check_name(name): etag}
        call = self._calls.put([write], etags, device, request_id, timeout)
        return self._drive(call)[0]

    def get(self, name: str, *, timeout: float | None = None) -> Array:
        """Download a stored tensor, or raise `NotFound`."""
        return self.run(self[name], timeout=timeout)

    def stat(self, name: str, *, timeout: float | None = None) -> Handle:
        """Return a stored tensor's handle, without downloading the tensor, or raise `NotFound`."""
        return self._drive(self._calls.stat(name, timeout))

    def list(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[Handle]:
        """Return the handles of the stored tensors whose names start with `prefix`, sorted by name."""
        return self._drive(self._calls.list_tensors(prefix, timeout))

    def delete(self, name: str, *, request_id: str | None = None, timeout: float | None = None) -> None:
        """Delete a stored tensor, or raise `NotFound`."""
        self.run(delete=[name], request_id=request_id, timeout=timeout)

    def explain(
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
        """Describe how `run` would execute with these arguments. Nothing runs, and large inputs are not sent.

        >>> c.explain(ts.nonzero(np.eye(3))).outputs
        [(dtype('int64'), (2, None))]
        """
        call = self._calls.explain(outputs, store, delete, etags, device, timeout, ttl, overwrite, request_id)
        return self._drive(call)

    def create_table(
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
        """Create a table whose columns, and first rows if any, are those of `data`.

        It raises `Conflict` if any tensor's name starts with `name` and a slash.

        Args:
            data: As for `Table.upsert`.
            key: The column of unique integers or strings by which rows are known.
            sharded, device, request_id: As for `put`.

        >>> c.create_table("pets", {"name": ["Rex", "Tom"], "age": [3, 5]}, key="name")
        <Table 'pets': name string (key), age int64>
        """
        call = table_calls.create(self._calls, name, data, key, sharded, device, request_id, timeout)
        return Table(self, self._drive(call))

    def table(self, name: str, *, timeout: float | None = None) -> Table:
        """Return a stored table, or raise `NotFound`."""
        return Table(self, self._drive(table_calls.describe(self._calls, name, timeout)))

    def list_tables(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[str]:
        """Return the names of the tables that start with `prefix`, sorted."""
        return self._drive(table_calls.list_names(self._calls, prefix, timeout))

    def drop_table(self, name: str, *, request_id: str | None = None, timeout: float | None = None) -> None:
        """Delete a table, or raise `NotFound`."""
        self._drive(table_calls.drop(self._calls, name, request_id, timeout))

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """Describe the server and its devices."""
        return self._drive(self._calls.info(timeout))

    def close(self) -> None:
        """Close the connections. Later calls raise `FailedPrecondition`."""
        for connection in self._detach(os.getpid()):
            connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drive(self, call: Call[_Result]) -> _Result:
        """Perform each action that `call` yields, and return its result."""
        resume: Any = call.send
        outcome = None
        while True:
            try:
                action = resume(outcome)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]
            try:
                resume, outcome = call.send, self._perform(action)
            except Error as error:
                resume, outcome = call.throw, error

    def _perform(self, action: Action) -> Any:
        if isinstance(action, Pipelined):
            with Attempt(self, False, action.is_write) as connection:
                return self._pipeline_of(connection).call(action)
        if isinstance(action, Pause):
            return time.sleep(action.seconds)
        if isinstance(action, Unary):
            with Attempt(self, len(action.request) > BULK_BYTES, action.is_write) as connection:
                return connection.unary(action)
        with (
            Attempt(self, True, action.is_write) as connection,
            contextlib.closing(connection.stream(action.messages, action.timeout, action.method)) as replies,
        ):
            for reply in replies:
                action.feed(reply)


class Attempt:
    """A context manager that holds a pooled connection for one RPC, and turns gRPC's errors into `Error`s."""

    __slots__ = ("_client", "_connection", "_pool", "_started")

    def __init__(self, client: Client, is_bulk: bool, is_write: bool) -> None:
        self._client, self._pool = client, client._connection_pool(os.getpid())
        self._connection: BlockingGrpc | BlockingLocal = self._pool.acquire(self, is_bulk, is_write)
        self._started = time.monotonic()

    def __enter__(self) -> BlockingGrpc | BlockingLocal:
        return self._connection

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        error = failure if isinstance(failure, Error) else None
        if isinstance(failure, grpc.RpcError):
            error = from_rpc(failure, self._connection.address)
        try:
            if self._pool.release(self._connection, self._started, error):
                self._connection.close()
        finally:
            FORK_GUARD.leave(self)
        if error and error is not failure:
            raise error from failure
        if isinstance(failure, ValueError) and not error and self._client._closed:  # The channel was closed.
            raise closed_error() from None
