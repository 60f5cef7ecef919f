"""A client's connection pool: the choice of a replica and a connection for each RPC, and reconnection.

gRPC drops a connection whose ping goes unanswered, and a ping waits behind the data that was sent before it.
So each server gets two connections. The one for small calls is dropped within seconds of going silent. The
one for bulk transfers has a ping timeout that allows for a slow network, and is instead closed when it is
idle or a call on it times out.
"""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections.abc import Sequence
from typing import Any

import grpc

from tensorsift._errors import Error, Unreachable
from tensorsift._forks import FORK_GUARD
from tensorsift._shared import wire

BULK_BYTES = 64 << 10  # A larger request uses the bulk connection.
#: A channel that cannot connect is replaced after this long, since gRPC backs off for minutes from a name
#: that did not resolve.
RENEW_SECONDS = 1.0
#: How long reads avoid a replica after it refused a connection, and after it failed slowly or timed out.
AVOID_REFUSED_SECONDS, AVOID_SILENT_SECONDS = 2.0, 30.0

_UNARY_METHODS = ("Run", "Explain", "GetTensor", "ListTensors", "GetServerInfo")
_OPTIONS = {
    "grpc.max_receive_message_length": wire.MAX_MESSAGE_BYTES,
    "grpc.use_local_subchannel_pool": 1,  # A forked child must not share its parent's connection.
    "grpc.enable_channelz": 0,  # Its counters would slow every call.
    "grpc.enable_retries": 0,  # The SDK retries, and gRPC's own retries would buffer a stream's messages.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 5000,  # Despite its name, how long one attempt to connect may take.
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # Clients of a name with several addresses would otherwise all pick its first.
    "grpc.service_config": json.dumps(
        {"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}
    ),
    "grpc.keepalive_time_ms": 10_000,  # With no deadline, only pings notice a host that has vanished.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
}
_SMALL_OPTIONS = {
    "grpc.http2.ping_timeout_ms": 15_000,
    # A fixed window needs no pings to measure it, which a large reply on a slow network would delay.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": wire.MAX_MESSAGE_BYTES,
}
_BULK_OPTIONS = {
    "grpc.http2.ping_timeout_ms": wire.SLOW_PING_MILLISECONDS,
    "grpc.http2.settings_timeout": wire.SLOW_PING_MILLISECONDS,
    "grpc.client_idle_timeout_ms": 10_000,
}


class Connection:
    """A gRPC channel, blocking or asyncio, and its RPC methods, which take and return serialised messages."""

    def __init__(
        self, api: Any, address: str, credentials: grpc.ChannelCredentials | None, is_bulk: bool
    ) -> None:
        is_local = address.startswith(("127.", "localhost:", "[::1]:"))
        options = _OPTIONS | (_BULK_OPTIONS if is_bulk else _SMALL_OPTIONS)
        channel_options = [*options.items(), ("grpc.enable_http_proxy", int(not is_local))]
        if credentials is None:
            self.channel = api.insecure_channel(address, channel_options)
        else:
            self.channel = api.secure_channel(address, credentials, channel_options)
        self.unary = {name: self.channel.unary_unary(f"/{wire.SERVICE}/{name}") for name in _UNARY_METHODS}
        self.stream = self.channel.stream_stream(f"/{wire.SERVICE}/RunStream")
        self.address, self.is_bulk, self.opened = address, is_bulk, time.monotonic()
        self.in_flight = 0  #: How many RPCs are using the channel.


class ConnectionPool:
    """The connections of one client in one process or event loop. Thread-safe."""

    def __init__(
        self, api: Any, addresses: Sequence[str], credentials: grpc.ChannelCredentials | None
    ) -> None:
        self._api, self._addresses, self._credentials = api, addresses, credentials
        self._lock = threading.Lock()
        #: The connection for new RPCs, by address and by whether it is for bulk transfers.
        self._current: dict[tuple[str, bool], Connection] = {}
        #: Connections that have been replaced, but still have RPCs in flight.
        self._retired: set[Connection] = set()
        #: For each replica that has failed, when to try it again.
        self._avoid_until: dict[str, float] = {}
        #: Starts at an arbitrary number, so that short-lived clients do not all pick the first replica.
        self._round_robin = itertools.count(id(self) // 16)

    def acquire(self, attempt: object, is_bulk: bool, is_write: bool) -> Connection:
        """Take a connection for one RPC, and enter `FORK_GUARD`.

        Reads take turns among the replicas. Writes go to the first, so that a retry reaches the server that
        knows its request id.
        """
        FORK_GUARD.enter(attempt)
        try:
            with self._lock:
                uses_first = is_write or len(self._addresses) == 1
                address = self._addresses[0] if uses_first else self._next_replica()
                if not (connection := self._current.get((address, is_bulk))):
                    connection = Connection(self._api, address, self._credentials, is_bulk)
                    self._current[address, is_bulk] = connection
                connection.in_flight += 1
                return connection
        except BaseException:
            FORK_GUARD.leave(attempt)
            raise

    def release(self, connection: Connection, started: float, error: Error | None) -> Any:
        """Record the outcome of an RPC. The caller must leave `FORK_GUARD` itself.

        Returns the channel, for the caller to close, if this was the last RPC on a retired connection.
        """
        with self._lock:
            connection.in_flight -= 1
            if error and error.reason in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                self._record_failure(connection, started, error)
            elif self._avoid_until:
                self._avoid_until.pop(connection.address, None)
            if connection.in_flight or connection not in self._retired:
                return None
            self._retired.remove(connection)
            return connection.channel

    def detach(self) -> list[Any]:
        """Empty the pool, and return its channels for the caller to close."""
        with self._lock:
            channels = [connection.channel for connection in (*self._current.values(), *self._retired)]
            self._current.clear()
            self._retired.clear()
            return channels

    def _next_replica(self) -> str:
        now = time.monotonic()
        healthy = [address for address in self._addresses if self._avoid_until.get(address, 0) <= now]
        usable = healthy or self._addresses
        address = usable[next(self._round_robin) % len(usable)]
        if address in self._avoid_until:  # This call probes the replica, while the others keep avoiding it.
            self._avoid_until[address] = now + AVOID_SILENT_SECONDS
        return address

    def _record_failure(self, connection: Connection, started: float, error: Error) -> None:
        """Avoid the replica for a while, and retire the connection if it may be dead."""
        now, timed_out = time.monotonic(), error.reason == "DEADLINE_EXCEEDED"
        was_slow = timed_out or now - started > AVOID_REFUSED_SECONDS
        avoid_seconds = AVOID_SILENT_SECONDS if was_slow else AVOID_REFUSED_SECONDS
        self._avoid_until[connection.address] = now + avoid_seconds
        may_be_dead = isinstance(error, Unreachable) or (timed_out and connection.is_bulk)
        key = connection.address, connection.is_bulk
        if may_be_dead and now - connection.opened > RENEW_SECONDS and self._current.get(key) is connection:
            self._retired.add(self._current.pop(key))
