"""A client's connection pool: the choice of a replica and a connection for each RPC, and reconnection."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from tensorsift._errors import Error, NotPipelined, Unreachable
from tensorsift._forks import FORK_GUARD
from tensorsift._transport.pipeline import Pipeline

#: A channel that cannot connect is replaced after this long, since gRPC backs off for minutes from a name
#: that did not resolve.
RENEW_SECONDS = 1.0
#: How long reads avoid a replica after it refused a connection, and after it failed slowly or timed out.
AVOID_REFUSED_SECONDS, AVOID_SILENT_SECONDS = 2.0, 30.0
#: How long small calls use Run after a server has refused a pipeline.
UNPIPELINED_SECONDS = 30.0


class Connection:
    """A way to one server. Each subclass has `unary`, `stream` and `close`, blocking or as coroutines."""

    def __init__(self, address: str, is_bulk: bool) -> None:
        self.address, self.is_bulk, self.opened = address, is_bulk, time.monotonic()
        self.in_flight = 0  #: How many RPCs are using it.
        self._opening = threading.Lock()
        self._pipeline: Any = None
        self._refused_at = -math.inf
        #: Its pipelines that may still have calls.
        self._pipelines: list[Pipeline] = []

    def pipeline(self) -> Any:
        """The pipeline for new calls, which is opened if the last one has ended or is draining."""
        if (pipeline := self._pipeline) and pipeline.is_open:
            return pipeline
        with self._opening:
            if pipeline := self._pipeline:
                self._refused_at = max(self._refused_at, pipeline.refused_at)
            if time.monotonic() < self._refused_at + UNPIPELINED_SECONDS:
                raise NotPipelined("NOT_PIPELINED", "the server has refused a pipeline")
            if not (pipeline and pipeline.is_open):
                try:
                    self._pipeline = self._open_pipeline()
                except NotPipelined:
                    self._refused_at = math.inf
                    raise
                self._pipelines = [*(older for older in self._pipelines if older.is_awaited), self._pipeline]
            return self._pipeline

    def _open_pipeline(self) -> Pipeline:
        raise NotImplementedError


class ConnectionPool:
    """The connections of one client in one process or event loop. Thread-safe."""

    def __init__(
        self, addresses: Sequence[str], connect: Callable[[str, bool], Any], uses_grpc: bool
    ) -> None:
        """`connect` takes an address, and whether the connection is for bulk transfers."""
        self._addresses, self._connect, self._uses_grpc = addresses, connect, uses_grpc
        self._lock = threading.Lock()
        #: The connection for new RPCs, by address and by whether it is for bulk transfers.
        self._current: dict[tuple[str, bool], Connection] = {}
        #: Connections that have been replaced, but still have RPCs in flight.
        self._retired: set[Connection] = set()
        #: For each replica that has failed, when to try it again.
        self._avoid_until: dict[str, float] = {}
        #: Starts at an arbitrary number, so that short-lived clients do not all pick the first replica.
        self._round_robin = itertools.count(id(self) // 16)

    def acquire(self, attempt: object, is_bulk: bool, is_write: bool) -> Any:
        """Take a connection for one RPC, and enter `FORK_GUARD` if it may use gRPC.

        Reads take turns among the replicas. Writes go to the first, so that a retry reaches the server that
        knows its request id.
        """
        if self._uses_grpc:
            FORK_GUARD.enter(attempt)
        try:
            with self._lock:
                uses_first = is_write or len(self._addresses) == 1
                address = self._addresses[0] if uses_first else self._next_replica()
                if not (connection := self._current.get((address, is_bulk))):
                    connection = self._connect(address, is_bulk)
                    self._current[address, is_bulk] = connection
                connection.in_flight += 1
                return connection
        except BaseException:
            FORK_GUARD.leave(attempt)
            raise

    def release(self, connection: Connection, started: float, error: Error | None) -> bool:
        """Record the outcome of an RPC. The caller must leave `FORK_GUARD` itself.

        Returns whether the caller must close the connection, because it is retired and now unused.
        """
        with self._lock:
            connection.in_flight -= 1
            if error and error.reason in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                self._record_failure(connection, started, error)
            elif self._avoid_until:
                self._avoid_until.pop(connection.address, None)
            if connection.in_flight or connection not in self._retired:
                return False
            self._retired.remove(connection)
            return True

    def detach(self) -> list[Any]:
        """Empty the pool, and return its connections for the caller to close."""
        with self._lock:
            connections = [*self._current.values(), *self._retired]
            self._current.clear()
            self._retired.clear()
            return connections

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
