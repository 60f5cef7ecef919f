"""The server: its listeners, its health status and its periodic tasks."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
from grpc_health.v1 import health_pb2

from tensorsift import FailedPrecondition
from tensorsift._shared import wire
from tensorsift_kernels.compiler.pool import CompileError
from tensorsift_server.device.resident_memory import ResidentMemory
from tensorsift_server.execute.executor import Executor
from tensorsift_server.rpc import connections, grpc_compat
from tensorsift_server.rpc.admission import MAX_CALLS, TICK_SECONDS, WINDOW_BYTES, Admission
from tensorsift_server.rpc.auth import WATCH_SECONDS, Access
from tensorsift_server.rpc.call_log import CallLog
from tensorsift_server.rpc.handlers import Routes
from tensorsift_server.rpc.health import Health
from tensorsift_server.rpc.local.listener import LocalListener
from tensorsift_server.rpc.service import Service
from tensorsift_server.rpc.table_service import TableService
from tensorsift_server.tables.tables import Tables

if TYPE_CHECKING:
    from tensorsift_server.rpc.http.listener import HttpListener

log = logging.getLogger(__name__)

DRAIN_SECONDS = 20.0  # Less than Kubernetes's default grace period.
MAINTAIN_SECONDS = 1.0
_OPTIONS = {
    "grpc.max_receive_message_length": wire.MAX_MESSAGE_BYTES,
    "grpc.enable_channelz": 0,  # Its counters add to every call.
    "grpc.so_reuseport": 0,  # Otherwise two servers silently share a port.
    "grpc.http2.min_ping_interval_without_data_ms": 5000,  # The SDK pings every 10 s, idle or not.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
    # Answers to pings and settings wait behind a slow upload.
    "grpc.http2.ping_timeout_ms": wire.SLOW_PING_MILLISECONDS,
    "grpc.http2.settings_timeout": wire.SLOW_PING_MILLISECONDS,
    # gRPC answers a bare CANCELLED to calls beyond these, before admission could refuse them properly.
    "grpc.server.max_pending_requests": 4 * MAX_CALLS,
    "grpc.server.max_pending_requests_hard_limit": 4 * MAX_CALLS,
    "grpc.http2.lookahead_bytes": WINDOW_BYTES,
    "grpc.http2.max_frame_size": 4 << 20,
    # Otherwise each fast connection's read buffer keeps doubling. Older versions of gRPC ignore this.
    "grpc.experimental.tcp_max_read_buffer_size": 1 << 20,
}
_HEALTH = health_pb2.HealthCheckResponse


class Server:
    def __init__(self, executor: Executor, access: Access) -> None:
        self.executor = executor
        self._access = access
        self._resident = ResidentMemory(executor.pool.host.memory.limit, connections.throttle)
        self.admission = Admission(executor.pool.host.memory, self._resident)
        self.call_log = CallLog()
        self._grpc = grpc.aio.server(options=list(_OPTIONS.items()))
        self._health = Health(executor.pool.host.memory, self._resident)
        #: Why the server is not ready, apart from its devices.
        self._cause = "the server is compiling its kernels"
        self._is_stopping = False
        self._reported: bool | None = None
        self._tasks: list[asyncio.Task[None]] = []
        service = self._service = Service(executor, access, self.call_log.counts)
        self._tables = Tables(executor, service.compiler)
        self._routes = Routes(
            service, TableService(self._tables, access), self._health, self.admission, self.call_log
        )
        self._grpc.add_generic_rpc_handlers([self._routes])
        self.pipelines = self._routes.pipelines
        self._local: LocalListener | None = None
        self._http: HttpListener | None = None

    def unready(self) -> str:
        """Why health checks fail, or nothing if they pass."""
        if self._is_stopping:
            return "the server is stopping"
        return "a device has failed" if self.executor.has_failed_device() else self._cause

    def bind(self, address: str, tls: grpc.ServerCredentials | None) -> int:
        """Bind the address, and return the port's number."""
        try:
            port = self._grpc.add_secure_port(address, tls) if tls else self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise _cannot_listen(address) from None
        self._service.grpc_port = port
        return port

    def bind_http(self, host: str, port: int, tls: ssl.SSLContext | None, hosts: Sequence[str]) -> int:
        """Bind the HTTP port, and return its number. `hosts` are more names by which it may be called."""
        from tensorsift_server.rpc.http.listener import HttpListener  # aiohttp takes 0.3 s to import.
        from tensorsift_server.rpc.http.router import Router

        router = Router(self._routes, self.admission, self.executor.engine, self.unready, [host, *hosts])
        try:
            self._http = HttpListener(host, port, tls, self.admission, router)
        except OSError:
            raise _cannot_listen(f"{host}:{port}") from None
        self._service.http_port = self._http.port
        return self._http.port

    def bind_local(self, path: Path) -> LocalListener:
        """Create the local socket. The caller must close it."""
        self._local = LocalListener(path, self.admission, self.executor.pool.host, self._routes.handlers)
        return self._local

    async def start(self) -> None:
        await self._report_health()
        grpc_compat.install()
        await self._grpc.start()
        if self._local:
            self._local.start()
        if self._http:
            await self._http.start()
        background = (
            self._compile(),
            _every(TICK_SECONDS, self._reap_stalled),
            _every(MAINTAIN_SECONDS, self._maintain),
            _every(WATCH_SECONDS, self._access.watch),
        )
        self._tasks = [asyncio.create_task(work) for work in background]

    async def stop(self) -> None:
        """Refuse new calls, and give those under way time to finish."""
        self._is_stopping = True
        await self._health.servicer.enter_graceful_shutdown()
        self.pipelines.stop()
        listeners: list[Any] = [self._grpc, *filter(None, [self._local, self._http])]
        await asyncio.gather(*(listener.stop(DRAIN_SECONDS) for listener in listeners))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._tables.stop()
        while self.admission.calls:  # A cancelled call still finishes its commit.
            await asyncio.sleep(0.01)
        self._resident.stop_watching()

    async def _compile(self) -> None:
        try:
            await self.executor.pool.compile()
        except CompileError as error:
            self._cause = "a kernel could not be compiled; the server's log says why"
            log.error("%s", error)
        else:
            self._cause = ""
            await self._report_health()
            log.info("every kernel is ready")

    async def _reap_stalled(self) -> None:
        self.admission.reap_stalled()
        self._health.admission.reap_stalled()
        self.pipelines.tick()
        if self._local:
            self._local.reap_stalled()
        if self._http:
            self._http.tick()

    async def _maintain(self) -> None:
        await self._report_health()
        for device in self.executor.pool:
            device.memory.trim()
        await self._resident.trim()
        await self.executor.maintain()

    async def _report_health(self) -> None:
        if (serving := not self.unready()) != self._reported:
            self._reported = serving
            for service in ("", wire.SERVICE, wire.TABLE_SERVICE):
                await self._health.servicer.set(service, _HEALTH.SERVING if serving else _HEALTH.NOT_SERVING)


def _cannot_listen(address: str) -> FailedPrecondition:
    message = f"cannot listen on {address}: it is in use, or is not an address of this machine"
    return FailedPrecondition("CANNOT_LISTEN", message)


async def _every(seconds: float, work: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await work()
        except Exception:
            log.exception("housekeeping failed")
