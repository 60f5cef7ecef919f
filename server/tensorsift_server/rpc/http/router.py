"""Answers each HTTP request: a method's call, the health check, or one of the console's files."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from importlib import resources
from pathlib import PurePath

from aiohttp import web

from tensorsift import Error, InvalidArgument, Unavailable, Unimplemented
from tensorsift._shared.status import to_status
from tensorsift._shared.wire import SERVICE
from tensorsift_server.errors import quoted
from tensorsift_server.execute.engine import Engine
from tensorsift_server.rpc.admission import RETRY_SECONDS, Admission
from tensorsift_server.rpc.context import TransportRpcContext
from tensorsift_server.rpc.failures import timed_out
from tensorsift_server.rpc.handlers import Handler, Routes
from tensorsift_server.rpc.http import origins
from tensorsift_server.rpc.http.call import HttpCall
from tensorsift_server.rpc.http.json_method import json_method
from tensorsift_server.rpc.http.replies import HEADERS, JSON, PROTO, refusal

_Answer = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
_READS = "GET", "HEAD"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def console_files() -> dict[str, tuple[bytes, str]]:
    """The content and the type of each of the console's files, by its path."""
    return {
        "/" + file.name.removesuffix("index.html"): (file.read_bytes(), _TYPES[suffix])
        for file in (resources.files("tensorsift_server") / "console").iterdir()
        if (suffix := PurePath(file.name).suffix) in _TYPES
    }


class Router:
    """The routes of the HTTP port. Not thread-safe: use it from the event loop."""

    def __init__(
        self,
        routes: Routes,
        admission: Admission,
        engine: Engine,
        unready: Callable[[], str],
        hosts: Sequence[str],
    ) -> None:
        #: Once set, calls are refused.
        self.is_stopping = False
        self._admission, self._unready = admission, unready
        self._hosts = [host.lower() for host in hosts]
        #: By path: the HTTP methods that it takes, and what answers them.
        self.routes: dict[str, tuple[tuple[str, ...], _Answer]] = {"/healthz": (_READS, self._health)}
        for path, (content, content_type) in console_files().items():
            self.routes[path] = _READS, functools.partial(_file, content, content_type)
        for path, (descriptor, method) in routes.unary.items():
            as_json = routes.admitting(descriptor.name, json_method(descriptor, method, engine))
            handlers = {PROTO: routes.handlers[descriptor.name], JSON: as_json}
            self.routes[path] = ("POST",), functools.partial(self._call, handlers)

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        """The reply. A large one has been sent, but for its last bytes."""
        try:
            origins.check_host(host := request.headers.get("Host", ""), self._hosts)
            for origin in request.headers.getall("Origin", ()):
                origins.check_origin(origin, host, request.secure)
            if request.path not in self.routes:
                problem = f"{quoted(request.path)} is not a unary method, such as /{SERVICE}/Run"
                return refusal(Unimplemented("UNKNOWN_METHOD", f"{problem}; streams need gRPC"), 404)
            methods, answer = self.routes[request.path]
            if request.method not in methods:
                problem = f"{request.path} takes {methods[0]}, not {quoted(request.method)}"
                return refusal(
                    InvalidArgument("BAD_HTTP_METHOD", problem), 405, {"Allow": ", ".join(methods)}
                )
            return await answer(request)
        except Error as error:
            return refusal(error)

    async def _health(self, _: web.BaseRequest) -> web.Response:
        cause = self._unready()
        return web.Response(status=503 if cause else 200, text=f"{cause or 'ok'}\n", headers=HEADERS)

    async def _call(self, handlers: dict[str, Handler], request: web.BaseRequest) -> web.StreamResponse:
        if not (handler := handlers.get(request.content_type)):
            problem = (
                f"Content-Type is {quoted(request.headers.get('Content-Type', ''))}; use {JSON} or {PROTO}"
            )
            return refusal(InvalidArgument("BAD_HEADER", problem), 415, {"Accept-Post": f"{JSON}, {PROTO}"})
        if self.is_stopping:
            raise Unavailable("STOPPING", "the server is stopping, and did not start the call", RETRY_SECONDS)
        call = HttpCall(request)
        try:
            async with asyncio.timeout(call.time_remaining()):
                if (reply := await handler(TransportRpcContext(self._admission, call))) is not None:
                    await call.write(reply, is_whole=True)
        except TimeoutError:
            await call.abort(*to_status(timed_out()))
        assert call.response is not None
        return call.response


async def _file(content: bytes, content_type: str, _: web.BaseRequest) -> web.Response:
    return web.Response(body=content, content_type=content_type, charset="utf-8", headers=HEADERS)
