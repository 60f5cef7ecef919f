"""Listens on the HTTP port, limits its connections, and closes the idle ones."""

import asyncio
import logging
import resource
import socket
import ssl
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tensorsift_server.rpc.admission import STALL_SECONDS, Admission
from tensorsift_server.rpc.http.call import drop
from tensorsift_server.rpc.http.router import Router

log = logging.getLogger(__name__)
# aiohttp logs a traceback for each malformed request, with the bad line, which may hold a token.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

MAX_CONNECTIONS = 1024
FILES_PER_CONNECTION = 4  # This leaves most descriptors for everything else.
MAX_HEADERS = 64  # Each of up to 8 KiB.
HANDSHAKE_SECONDS = 10.0
LINGER_SECONDS = 10.0  # How long a refused body is read and dropped, so that its sender sees the refusal.
FLUSH_SECONDS = 3.0  # How long the last bytes of replies may delay a stop.
BUFFER_BYTES = 64 << 10  # A body is read ahead of its handler by twice this.
UNSENT_BYTES = 128 << 10  # What the system may queue. A slow caller gets that much before it counts as idle.


class HttpListener(web.Server):
    """The HTTP port. Not thread-safe: use it from the event loop.

    A connection is *idle* unless its request is with the router, where admission watches its transfers. So
    one that is slow to send its headers, or that leaves small replies unread, is idle too.
    """

    def __init__(
        self, host: str, port: int, tls: ssl.SSLContext | None, admission: Admission, router: Router
    ) -> None:
        super().__init__(
            self._serve,
            handler_cancellation=True,
            logger=log,
            access_log=None,
            auto_decompress=False,  # It would inflate a body before the token was checked.
            lingering_time=LINGER_SECONDS,
            max_headers=MAX_HEADERS,
            read_bufsize=BUFFER_BYTES,
        )
        self._socket = _listen(host, port)
        self._socket.setsockopt(socket.SOL_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        self.port: int = self._socket.getsockname()[1]
        self._tls, self._admission, self._router = tls, admission, router
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_connections = min(MAX_CONNECTIONS, max_files // FILES_PER_CONNECTION)
        self._accepting: asyncio.Server | None = None
        self._transports: dict[web.RequestHandler, asyncio.Transport] = {}
        #: When each idle connection became so, on `Admission.clock`, oldest first.
        self._idle: dict[web.RequestHandler, float] = {}
        self._requests: dict[web.RequestHandler, web.BaseRequest] = {}

    async def start(self) -> None:
        self._accepting = await asyncio.get_running_loop().create_server(
            self,
            sock=self._socket,
            backlog=socket.SOMAXCONN,
            ssl=self._tls,
            ssl_handshake_timeout=HANDSHAKE_SECONDS if self._tls else None,
        )

    def tick(self) -> None:
        """Close the connections that have been idle too long, and end the bodies that cannot go on."""
        for handler, request in self._requests.items():
            # aiohttp queues a bad chunk's error as the next request, and leaves this one's body waiting.
            if handler._messages and not request.content.is_eof():
                request.content.set_exception(HttpProcessingError())
        while self._idle and self._admission.clock - next(iter(self._idle.values())) > STALL_SECONDS:
            self._close_oldest()

    async def stop(self, seconds: float) -> None:
        """Refuse new calls, and give those under way this long to finish. Health checks are told why."""
        self._router.is_stopping = True
        await self._wait_while(lambda: self._admission.calls or self._requests, seconds)
        if self._accepting:
            self._accepting.close()
        for transport in list(self._transports.values()):
            transport.close()
        await self._wait_while(lambda: self._transports, FLUSH_SECONDS)
        for transport in list(self._transports.values()):
            drop(transport)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        self._transports[handler], self._idle[handler] = transport, self._admission.clock
        if len(self._transports) > self._max_connections:
            self._close_oldest()  # This one, if no other is idle.

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        self._transports.pop(handler, None)
        self._idle.pop(handler, None)

    async def _wait_while(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = self._admission.clock + seconds
        while condition() and self._admission.clock < deadline:
            await asyncio.sleep(0.01)

    def _close_oldest(self) -> None:
        del self._idle[handler := next(iter(self._idle))]
        drop(self._transports.pop(handler))

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        self._idle.pop(handler := request.protocol, None)
        self._requests[handler] = request
        try:
            return await self._router.answer(request)
        finally:
            del self._requests[handler]
            if handler in self._transports:
                self._idle[handler] = self._admission.clock


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(
        (host.strip("[]"), port),
        family=family,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=host == "[::]",  # As gRPC does.
    )
