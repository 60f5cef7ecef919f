"""The base class of the blocking and asyncio clients, and the validation of their connection settings."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import grpc

from tensorsift._arguments import bad_argument, check_name, check_timeout
from tensorsift._calls import Calls
from tensorsift._errors import FailedPrecondition, InvalidArgument
from tensorsift._transport.local_socket import PREFIX, is_local
from tensorsift._transport.pool import ConnectionPool
from tensorsift._values import Value

DEFAULT_ADDRESS = "127.0.0.1:50051"
NO_NAMES: tuple[str, ...] = ()
_File: TypeAlias = str | os.PathLike[str]
Tls: TypeAlias = bool | _File | tuple[_File, _File, _File] | grpc.ChannelCredentials | None


class _Pems(NamedTuple):
    """The arguments of `grpc.ssl_channel_credentials`, which, unlike its result, can be pickled."""

    authorities: bytes | None = None
    key: bytes | None = None
    certificate: bytes | None = None


class BaseClient:
    """A client's settings and connection pools. Subclasses add the methods that do I/O."""

    #: The classes of its connections.
    _grpc_connection: Any
    _local_connection: Any

    def __init__(
        self, address: str | Sequence[str], token: str | None, tls: Tls | _Pems, timeout: float | None
    ) -> None:
        if token and not (isinstance(token, str) and token.isascii() and token.isprintable()):
            raise InvalidArgument("BAD_TOKEN", "a token is printable ASCII text; look for a stray line break")
        self._addresses = _check_addresses(address)
        #: The server's address, or the first replica's.
        self.address = self._addresses[0]
        self._token, self._tls, self._timeout = token, _read_tls(tls), check_timeout(timeout)
        self._is_local = all(map(is_local, self._addresses))
        self._calls = Calls(self._timeout, self._is_local)
        self._pools: dict[Any, ConnectionPool] = {}
        #: The last pipeline used, if there is one server. Small reads go straight to it while it is open.
        self._direct: Any = None
        self._closed = False

    def __getitem__(self, name: str) -> Value:
        """A lazy reference to a stored tensor. The name is looked up by each call that uses the value."""
        return Value(check_name(name))

    __iter__ = None  # Otherwise Python would try client[0], client[1] and so on.

    def _settings(self) -> tuple[Any, ...]:
        """The constructor's arguments, for pickling. The unpickled client opens its own connections."""
        if isinstance(self._tls, grpc.ChannelCredentials):
            raise InvalidArgument(
                "BAD_CERTIFICATE",
                "a client with gRPC credentials cannot be pickled; "
                "give its files instead, as tls=(authorities, key, certificate)",
            )
        return self._addresses, self._token, self._tls, self._timeout

    def _connection_pool(self, owner: Hashable) -> ConnectionPool:
        """The connection pool of a process or an event loop. A connection works only where it was made."""
        if self._closed:
            raise closed_error()
        if not (pool := self._pools.get(owner)):
            tls = grpc.ssl_channel_credentials(*self._tls) if isinstance(self._tls, _Pems) else self._tls
            authorization = f"Bearer {self._token}" if self._token else ""
            over_grpc, locally = self._grpc_connection, self._local_connection

            def connect(address: str, is_bulk: bool) -> Any:
                if is_local(address):
                    return locally(address, is_bulk, authorization)
                return over_grpc(address, is_bulk, authorization, tls)

            pool = self._pools.setdefault(owner, ConnectionPool(self._addresses, connect, not self._is_local))
        return pool

    def _pipeline_of(self, connection: Any) -> Any:
        pipeline = connection.pipeline()
        if len(self._addresses) == 1 and not self._closed:
            self._direct = pipeline
        return pipeline

    def _detach(self, owner: Hashable) -> list[Any]:
        """Mark the client as closed, and return this owner's connections for the caller to close."""
        self._closed, self._direct = True, None
        pool = self._pools.pop(owner, None)
        return pool.detach() if pool else []


def closed_error() -> FailedPrecondition:
    return FailedPrecondition("CLIENT_CLOSED", "this client is closed; connect again")


def _check_addresses(address: Any) -> tuple[str, ...]:
    addresses = tuple(address) if isinstance(address, list | tuple) else (address,)
    if not addresses or not all(isinstance(item, str) and item.isprintable() and item for item in addresses):
        raise bad_argument("the address", address, "HOST:PORT or local:PATH, or a list of them")
    if url := next((item for item in addresses if item.startswith(("http://", "https://", "grpc://"))), None):
        raise bad_argument("the address", url, "HOST:PORT alone, with tls= if it speaks TLS")
    if PREFIX in addresses:
        raise bad_argument("the address", PREFIX, "local:PATH, with the path of the server's --socket")
    return tuple(dict.fromkeys(map(_absolute, addresses)))


def _absolute(address: str) -> str:
    """The address, with a socket's path made independent of the working directory."""
    return PREFIX + str(Path(address.removeprefix(PREFIX)).absolute()) if is_local(address) else address


def _read_tls(tls: Any) -> _Pems | grpc.ChannelCredentials | None:
    if isinstance(tls, _Pems | grpc.ChannelCredentials):
        return tls
    if isinstance(tls, bool | None):
        return _Pems() if tls else None
    paths = tls if isinstance(tls, tuple) and len(tls) == len(_Pems._fields) else (tls,)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        accepted = "True, the path of a PEM file of authorities, or paths (authorities, key, certificate)"
        raise InvalidArgument("BAD_CERTIFICATE", f"tls is a {type(tls).__name__}; use {accepted}")
    return _Pems(*map(_read_pem, paths, ("CERTIFICATE", "PRIVATE KEY", "CERTIFICATE")))


def _read_pem(path: _File, label: str) -> bytes:
    try:
        pem = Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgument("BAD_CERTIFICATE", f"cannot read {path}: {error.strerror}") from None
    if (start := pem.find(b"-----BEGIN ")) < 0 or f"{label}-----".encode() not in pem:
        raise InvalidArgument("BAD_CERTIFICATE", f"{path} is not a PEM file of {label.lower()}s")
    return pem[start:]
