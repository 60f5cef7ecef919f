"""What the two clients share: the channel, its settings, and names as operands."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from tensorsift import _wire
from tensorsift._calls import Calls
from tensorsift._errors import FailedPrecondition, InvalidArgument
from tensorsift._values import Value, checked_name

DEFAULT_ADDRESS = "127.0.0.1:50051"
Tls: TypeAlias = bool | str | os.PathLike[str] | grpc.ChannelCredentials | None

_UNARY_METHODS = ("Run", "Explain", "GetTensor", "ListTensors", "GetServerInfo")
_OPTIONS = {
    "grpc.max_receive_message_length": _wire.MAX_MESSAGE_BYTES,
    "grpc.use_local_subchannel_pool": 1,  # A forked child must not share its parent's connection.
    "grpc.enable_channelz": 0,  # Its counters add to every call.
    "grpc.enable_retries": 0,  # We retry, and gRPC's own layer would hold on to a stream's messages.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 5000,  # Despite its name, how long one attempt to connect may take.
    "grpc.keepalive_time_ms": 10_000,  # With no deadline, only pings notice a host that has vanished.
    "grpc.http2.max_pings_without_data": 0,
}


class Link:
    """An open channel, sync or asyncio, and its methods. They take and give bytes."""

    def __init__(self, api: Any, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        local = address.startswith(("127.", "localhost:", "[::1]:"))
        options = [*_OPTIONS.items(), ("grpc.enable_http_proxy", int(not local))]
        if credentials is None:
            self.channel = api.insecure_channel(address, options)
        else:
            self.channel = api.secure_channel(address, credentials, options)
        self.unary = {name: self.channel.unary_unary(f"/{_wire.SERVICE}/{name}") for name in _UNARY_METHODS}
        self.stream = self.channel.stream_stream(f"/{_wire.SERVICE}/RunStream")


class BaseClient:
    def __init__(self, api: Any, address: str, token: str | None, tls: Tls, timeout: float | None) -> None:
        if token and not (token.isascii() and token.isprintable()):
            raise InvalidArgument("BAD_TOKEN", "a token is printable ASCII; look for a stray line break")
        #: The server's HOST:PORT.
        self.address = address
        self._api = api
        self._credentials = _credentials(tls)
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._calls = Calls(timeout)
        self._links: dict[int, Link] = {}  # By process: a channel does not survive a fork.
        self._closed = False

    def __getitem__(self, name: str) -> Value:
        """The tensor that has this name when a call runs."""
        return Value(checked_name(name))

    __iter__ = None  # Otherwise `name in client` would try client[0], client[1] and so on.

    def _link(self) -> Link:
        if self._closed:
            raise FailedPrecondition("CLIENT_CLOSED", "this client is closed; connect again")
        pid = os.getpid()
        return self._links.get(pid) or self._links.setdefault(
            pid, Link(self._api, self.address, self._credentials)
        )

    def _detach(self) -> Any:
        """Refuse further calls, and give up this process's channel, if it has one."""
        self._closed = True
        link = self._links.pop(os.getpid(), None)
        return link and link.channel


def _credentials(tls: Tls) -> grpc.ChannelCredentials | None:
    if isinstance(tls, str | os.PathLike):
        pem = Path(tls).read_bytes()
        if (start := pem.find(b"-----BEGIN CERTIFICATE-----")) < 0:
            raise InvalidArgument("BAD_CERTIFICATE", f"{tls} is not a PEM file of certificates")
        return grpc.ssl_channel_credentials(pem[start:])
    return grpc.ssl_channel_credentials() if tls is True else tls or None
