"""The blocking client."""

from __future__ import annotations

import builtins
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar, overload

import grpc

from tensorsift._calls import Call, Pause, Stream, Ttl, Unary
from tensorsift._channel import DEFAULT_ADDRESS, BaseClient, Tls
from tensorsift._dtypes import Array
from tensorsift._errors import from_rpc
from tensorsift._reports import Explanation, ServerInfo
from tensorsift._values import Handle, Operand, Value

_Result = TypeVar("_Result")


def connect(
    address: str = DEFAULT_ADDRESS, *, token: str | None = None, tls: Tls = None, timeout: float | None = None
) -> Client:
    """A client of the server at `address`. It connects on first use, and again whenever it has to.

    `tls` is True to trust the system's authorities, the path of a PEM file of authorities, or
    `grpc.ssl_channel_credentials(...)` for mutual TLS. `timeout` is the default for every call, in
    seconds, and covers its retries.
    """
    return Client(grpc, address, token, tls, timeout)


class Client(BaseClient):
    """Made by `connect` or `local`. Threads may share it."""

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
        device: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Compute `outputs` in one call, and return them as arrays, in the same tuples, lists and dicts.

        `store` and `delete` are committed together, and only if each name in `etags` still has that etag.

        >>> best, at = ts.topk([0.5, 2.0, 1.0], 2)
        >>> c.run({"at": at}, store={"best": best})
        {'at': array([1, 2])}
        >>> c.get("best")
        array([2., 1.])
        """
        return self._drive(self._calls.run(outputs, store, delete, etags, device, timeout))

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
        timeout: float | None = None,
    ) -> Handle:
        """Store an array, or a value computed on the server.

        It expires after `ttl` seconds; None keeps the name's expiry, and 0 clears it. It raises `Conflict`
        if the name no longer has `etag`, or if it exists and `overwrite` is false.

        >>> c.put("eye", np.eye(2, dtype="float32"), device="cpu")
        <Handle 'eye': float32[2, 2] on cpu>
        """
        call = self._calls.put({name: value}, ttl, {name: etag}, overwrite, device, sharded, timeout)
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

    def delete(self, name: str, *, timeout: float | None = None) -> None:
        """Delete a stored tensor, or raise `NotFound`."""
        self.run(delete=[name], timeout=timeout)

    def explain(
        self,
        *outputs: Any,
        store: Mapping[str, Operand] | None = None,
        delete: Iterable[str] = (),
        etags: Mapping[str, str] | None = None,
        device: str | None = None,
        timeout: float | None = None,
    ) -> Explanation:
        """How `run` would run with these arguments. Nothing runs, and large inputs are not sent.

        >>> c.explain(ts.nonzero(np.eye(3))).outputs
        [(dtype('int64'), (2, None))]
        """
        return self._drive(self._calls.explain(outputs, store, delete, etags, device, timeout))

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """Describe the server and its devices."""
        return self._drive(self._calls.info(timeout))

    def close(self) -> None:
        if channel := self._detach():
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
            except grpc.RpcError as failure:
                resume, outcome = call.throw, from_rpc(failure)

    def _perform(self, action: Unary | Stream | Pause) -> Any:
        if isinstance(action, Unary):
            return self._link().unary[action.method](action.request, action.timeout, self._metadata)
        if isinstance(action, Pause):
            return time.sleep(action.seconds)
        replies = self._link().stream(action.messages, action.timeout, self._metadata)
        try:
            for reply in replies:
                action.feed(reply)
        finally:
            replies.cancel()
