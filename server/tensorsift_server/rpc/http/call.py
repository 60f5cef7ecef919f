"""One call over HTTP, with the methods of gRPC's context that the handlers use."""

from __future__ import annotations

import asyncio
import contextlib
import re
import socket
import struct
import time
import zlib
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import grpc
from aiohttp import web
from aiohttp.http import HttpProcessingError

from tensorsift import InvalidArgument, ResourceExhausted, Unimplemented
from tensorsift._shared.wire import MAX_MESSAGE_BYTES
from tensorsift_server.errors import quoted
from tensorsift_server.rpc.admission import WINDOW_BYTES
from tensorsift_server.rpc.codec.encode import SMALL_BYTES
from tensorsift_server.rpc.failures import caller_gone
from tensorsift_server.rpc.http.replies import HEADERS, status_reply

_TIMEOUT = re.compile("[0-9]{1,10}")
_GZIP = 16 + zlib.MAX_WBITS


class HttpCall:
    """A unary request of the Connect protocol, and its reply. Losing the connection cancels the handler."""

    def __init__(self, request: web.BaseRequest) -> None:
        #: The reply, once it is known. A large one is sent as it is written.
        self.response: web.StreamResponse | None = None
        self._request, self._began = request, time.monotonic()
        self._transport: Any = request.transport
        self._peer = request.get_extra_info("peername") or ("", 0)
        #: While the body is read: the means to interrupt that.
        self._reading: asyncio.Timeout | None = None
        timeout, version = map(request.headers.get, ("Connect-Timeout-Ms", "Connect-Protocol-Version"))
        if timeout is not None and not _TIMEOUT.fullmatch(timeout):
            raise InvalidArgument(
                "BAD_HEADER", f"Connect-Timeout-Ms is {quoted(timeout)}; use up to 10 digits"
            )
        if version not in (None, "1"):
            raise InvalidArgument("BAD_HEADER", f"Connect-Protocol-Version is {quoted(str(version))}; use 1")
        self._seconds = None if timeout is None else int(timeout) / 1000
        self._encoding = request.headers.get("Content-Encoding", "identity").lower()
        if self._encoding not in ("identity", "gzip"):
            raise Unimplemented(
                "BAD_HEADER", f"Content-Encoding is {quoted(self._encoding)}; use gzip, or none"
            )

    def peer(self) -> str:
        """The caller's address, as gRPC would write it."""
        host, port, *_ = self._peer
        return f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return [("authorization", value) for value in self._request.headers.getall("Authorization", ())]

    def time_remaining(self) -> float | None:
        return None if self._seconds is None else self._began + self._seconds - time.monotonic()

    async def read(self) -> bytes:
        """The whole body, inflated. As in gRPC, it raises `AbortError` if `abort` is called meanwhile."""
        try:
            async with asyncio.timeout(None) as self._reading:
                return await self._read_body()
        except TimeoutError:
            raise grpc.aio.AbortError from None
        finally:
            self._reading = None

    async def _read_body(self) -> bytes:
        request = self._request
        check_size(request.content_length or 0, "the body")
        parts = _limited(request.content.iter_any(), "the body")
        if self._encoding == "gzip":
            parts = _limited(_inflated(parts), "the inflated body")
        try:
            if request.headers.get("Expect", "").lower() == "100-continue":
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return b"".join([part async for part in parts])
        except zlib.error:
            raise InvalidArgument("BAD_MESSAGE", "the body is not one whole gzip stream") from None
        except HttpProcessingError:
            raise InvalidArgument("BAD_MESSAGE", "the body's chunked encoding is broken") from None
        except OSError:
            raise caller_gone() from None

    async def write(self, part: bytes, is_whole: bool = False) -> None:
        """Send the next part of a successful reply, or all of it."""
        if is_whole and len(part) <= SMALL_BYTES:  # Admission does not watch it, so the listener must.
            self.response = web.Response(body=part, headers=self._headers())
            return
        try:
            if self.response is None:
                self.response = web.StreamResponse(headers=self._headers())
                self.response.content_length = len(part) if is_whole else None
                await self.response.prepare(self._request)
            for at in range(0, len(part), WINDOW_BYTES):  # The transport may copy what it is given.
                await self.response.write(part[at : at + WINDOW_BYTES])
        except OSError:
            raise asyncio.CancelledError from None

    async def abort(self, _: grpc.StatusCode, __: str, trailers: tuple[tuple[str, bytes], ...]) -> None:
        """Fail the call, and end any read. A reply that has begun can only be cut short."""
        if self.response is not None and self.response.prepared:
            return self.reset()
        self.response = status_reply(trailers)
        if self._reading:
            self._reading.reschedule(0)
        return None

    def reset(self) -> None:
        drop(self._transport)

    def _headers(self) -> dict[str, str]:
        timing = f"call;dur={(time.monotonic() - self._began) * 1000:.3f}"
        return HEADERS | {"Content-Type": self._request.content_type, "Server-Timing": timing}


def drop(transport: asyncio.Transport) -> None:
    """Close a connection at once. If its caller has stopped reading, the system's buffers are freed too."""
    if transport.get_write_buffer_size() and (sock := transport.get_extra_info("socket")):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


def check_size(nbytes: int, what: str) -> None:
    if nbytes > MAX_MESSAGE_BYTES:
        problem = f"{what} has over {MAX_MESSAGE_BYTES:,} bytes; split it, or stream it over gRPC"
        raise ResourceExhausted("MESSAGE_TOO_LARGE", problem)


async def _limited(parts: AsyncIterable[bytes], what: str) -> AsyncIterator[bytes]:
    size = 0
    async for part in parts:
        check_size(size := size + len(part), what)
        yield part


async def _inflated(parts: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """A few bytes can take long to inflate, so this does a little at a time."""
    inflater, is_empty = zlib.decompressobj(_GZIP), True
    async for part in parts:
        is_empty = False
        while part:
            yield inflater.decompress(part, WINDOW_BYTES)
            if inflater.unused_data:
                raise zlib.error
            part = inflater.unconsumed_tail
            await asyncio.sleep(0)
    if not (inflater.eof or is_empty):
        raise zlib.error
