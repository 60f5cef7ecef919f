"""The blocking client."""

from __future__ import annotations

import builtins
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, overload

import grpc

from tensorsift._arguments import Ttl, checked_name
from tensorsift._calls import Call, Pause, Stream, Unary, write_options
from tensorsift._channel import DEFAULT_ADDRESS, BaseClient, Tls, closed_error
from tensorsift._errors import Error, InvalidArgument, NotFound
from tensorsift._forks import GATE
from tensorsift._links import BULK_BYTES, Link
from tensorsift._reports import Explanation, ServerInfo
from tensorsift._shared.dtypes import Array
from tensorsift._shared.status import from_rpc
from tensorsift._values import Handle, Operand, Value

_Result = TypeVar("_Result")


def connect(
    address: str | Sequence[str] = DEFAULT_ADDRESS,
    *,
    token: str | None = None,
    tls: Tls = None,
    timeout: float | None = None,
) -> Client:
    """A client of the server at `address`. It connects on first use, and again whenever it has to.

    A list of addresses names read-only replicas, over which calls are spread. `tls` is True to trust the
    system's authorities, the path of a PEM file of authorities, or for mutual TLS, the paths (authorities,
    key, certificate) or `grpc.ssl_channel_credentials(...)`. `timeout` is the default for every call, in
    seconds, and covers its retries.
    """
    return Client(address, token, tls, timeout)


class Client(BaseClient):
    """Made by `connect` or `local`. Threads may share it, and a pickled copy connects by itself."""

    _api = grpc

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, self._settings()

    def __contains__(self, name: object) -> bool:
        """Ask the server whether a tensor has this name."""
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
        delete: Iterable[str] = (),
        etags: Mapping[str, str] | None = None,
        ttl: Ttl = None,
        overwrite: bool = True,
        device: str | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Compute `outputs` in one call, and return them as arrays, in the same tuples, lists and dicts.

        `store` and `delete` are committed together, and only if each name in `etags` still has that etag.
        `ttl`, `overwrite` and `request_id` are as for `put`.

        >>> best, at = ts.topk([0.5, 2.0, 1.0], 2)
        >>> c.run({"at": at}, store={"best": best})
        {'at': array([1, 2])}
        >>> c.get("best")
        array([2., 1.])
        """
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
        """Store an array, or a value computed on the server.

        It expires after `ttl` seconds, or with 0, never. With no `ttl`, an update keeps the name's expiry,
        and new data has none. It raises `Conflict` if the name no longer has `etag`, or if it exists and
        `overwrite` is false. Calls with one `request_id` are applied once, within an hour.

        >>> c.put("eye", np.eye(2, dtype="float32"), device="cpu")
        <Handle 'eye': float32[2, 2] on cpu>
        """
        write = name, value, write_options(ttl, overwrite, sharded)
        etags = None if etag is None else {checked_name(name): etag}
        call = self._calls.put([write], etags, device, request_id, timeout)
        return self._drive(call)[0]

    def get(self, name: str, *, timeout: float | None = None) -> Array:
        """Download a stored tensor."""
        return self.run(self[name], timeout=timeout)

    def stat(self, name: str, *, timeout: float | None = None) -> Handle:
        """Describe a stored tensor."""
        return self._drive(self._calls.stat(name, timeout))

    def list(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[Handle]:
        """Describe the stored tensors whose names start with `prefix`, sorted by name."""
        return self._drive(self._calls.handles(prefix, timeout))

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
        """How `run` would run with these arguments. Nothing runs, and large inputs are not sent.

        >>> c.explain(ts.nonzero(np.eye(3))).outputs
        [(dtype('int64'), (2, None))]
        """
        call = self._calls.explain(outputs, store, delete, etags, device, timeout, ttl, overwrite, request_id)
        return self._drive(call)

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """Describe the server and its devices."""
        return self._drive(self._calls.info(timeout))

    def close(self) -> None:
        for channel in self._detach(os.getpid()):
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drive(self, call: Call[_Result]) -> _Result:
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

    def _perform(self, action: Unary | Stream | Pause) -> Any:
        if isinstance(action, Pause):
            return time.sleep(action.seconds)
        if isinstance(action, Unary):
            with Attempt(self, len(action.request) > BULK_BYTES, action.is_write) as link:
                return link.unary[action.method](action.request, action.timeout, self._metadata)
        with Attempt(self, True, action.is_write) as link:
            replies = link.stream(action.messages, action.timeout, self._metadata)
            try:
                for reply in replies:
                    action.feed(reply)
            finally:
                replies.cancel()


class Attempt:
    """Lends a link for one RPC, and raises its failure as an `Error`."""

    __slots__ = ("_began", "_client", "_link", "_links")

    def __init__(self, client: Client, is_bulk: bool, is_write: bool) -> None:
        self._client, self._links = client, client._links_of(os.getpid())
        self._link, self._began = self._links.borrow(self, is_bulk, is_write), time.monotonic()

    def __enter__(self) -> Link:
        return self._link

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        error = from_rpc(failure, self._link.address) if isinstance(failure, grpc.RpcError) else None
        try:
            if channel := self._links.give_back(self._link, self._began, error):
                channel.close()
        finally:
            GATE.leave(self)
        if error:
            raise error from failure
        if isinstance(failure, ValueError) and self._client._closed:  # By another thread, just now.
            raise closed_error() from None
