"""What each client method does, without I/O.

A call is a generator. It yields what it wants sent or waited for; a client does that, sync or asyncio,
and sends back the reply or throws in the error.
"""

from __future__ import annotations

import datetime
import math
import os
import random
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tensorsift import _wire
from tensorsift._dtypes import DTYPE_OF, Array
from tensorsift._errors import DeadlineExceeded, Error, InvalidArgument, Unavailable
from tensorsift._program import INLINE_BYTES, Program
from tensorsift._replies import Download, inline_array
from tensorsift._reports import DeviceInfo, Explanation, ServerInfo
from tensorsift._values import Fields, Handle, Message, Source, Value, as_source, checked_name
from tensorsift.v1 import service_pb2

RETRY_SECONDS = 3.0  # How long after its first failure a call is still tried again.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.02, 0.5
MAX_HINTS = 1024
_SEQUENCES = (tuple, list)


class Unary(NamedTuple):
    """Answered with the reply's bytes."""

    method: str
    request: bytes
    timeout: float | None


class Stream(NamedTuple):
    """A RunStream, each of whose replies goes to `feed`."""

    messages: Iterator[bytes]
    feed: Callable[[bytes], None]
    timeout: float | None


class Pause(NamedTuple):
    seconds: float


_Result = TypeVar("_Result")
Call: TypeAlias = Generator[Unary | Stream | Pause, Any, _Result]
Ttl: TypeAlias = float | datetime.timedelta | None


class Attempts:
    """One call's deadline, and when to try it again. Writes carry a request id, so a repeat is safe."""

    __slots__ = ("_deadline", "_give_up", "_pause")

    def __init__(self, timeout: float | None) -> None:
        self._deadline = None if timeout is None or timeout == math.inf else time.monotonic() + timeout
        self._give_up: float | None = None
        self._pause = FIRST_PAUSE_SECONDS

    def time_left(self) -> float | None:
        if self._deadline is None:
            return None
        if (left := self._deadline - time.monotonic()) <= 0:
            raise DeadlineExceeded("DEADLINE_EXCEEDED", "the timeout passed before the call was answered")
        return left

    def after(self, error: Error) -> Pause:
        """How long to wait before the next attempt. Raises `error` if there is to be none."""
        if error.retry_after is None and not isinstance(error, Unavailable):
            raise error
        now = time.monotonic()
        self._give_up = self._give_up or min(now + RETRY_SECONDS, self._deadline or math.inf)
        pause = max(self._pause, error.retry_after or 0) * (1 + random.SystemRandom().random() / 2)
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        if now + pause >= self._give_up:
            raise error
        return Pause(pause)


class Calls:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        #: Hashes of programs whose last reply was large. They are streamed at once, rather than run twice.
        self._large: set[int] = set()
        #: Told the bytes moved and the total, as a stream goes up or comes down.
        self.progress: Callable[[int, int], None] | None = None

    def run(
        self,
        outputs: tuple[Any, ...],
        store: Mapping[str, Any] | None,
        delete: Iterable[str],
        etags: Mapping[str, str] | None,
        device: str | None,
        timeout: float | None,
    ) -> Call[Any]:
        program, fields = _program(outputs, store, delete, etags, device)
        _, arrays = yield from self._run(program, fields, timeout)
        return _filled(outputs[0] if len(outputs) == 1 else outputs, iter(arrays)) if outputs else None

    def put(
        self,
        values: Mapping[str, Any],
        ttl: Ttl,
        etags: Mapping[str, str | None],
        overwrite: bool,
        device: str | None,
        sharded: bool,
        timeout: float | None,
    ) -> Call[list[Handle]]:
        options: Fields = (("create_only", not overwrite), ("sharded", sharded))
        if ttl is not None:
            options += (("ttl", _duration(ttl)),)
        writes = [
            ((("name", checked_name(name)), *options), as_source(value)) for name, value in values.items()
        ]
        guards = {name: etag for name, etag in etags.items() if etag is not None}
        fields = {"request_id": _request_id(), "device": device, "etags": guards}
        response, _ = yield from self._run(Program((), writes), fields, timeout)
        return [Handle(info) for info in response.writes]

    def explain(
        self,
        outputs: tuple[Any, ...],
        store: Mapping[str, Any] | None,
        delete: Iterable[str],
        etags: Mapping[str, str] | None,
        device: str | None,
        timeout: float | None,
    ) -> Call[Explanation]:
        program, fields = _program(outputs, store, delete, etags, device)
        request = _wire.encode_header(program.request(fields))
        raw = yield from _ask("Explain", request, self._attempts(timeout))
        plan = service_pb2.ExplainResponse.FromString(raw)
        types = [
            (DTYPE_OF[one.dtype], tuple(None if n < 0 else n for n in one.shape)) for one in plan.outputs
        ]
        return Explanation(types, plan.device, plan.memory_bytes, plan.text)

    def stat(self, name: str, timeout: float | None) -> Call[Handle]:
        request = service_pb2.GetTensorRequest(name=checked_name(name))
        raw = yield from _ask("GetTensor", request.SerializeToString(), self._attempts(timeout))
        return Handle(service_pb2.GetTensorResponse.FromString(raw).tensor)

    def handles(self, prefix: str, timeout: float | None) -> Call[list[Handle]]:
        request, attempts = (
            service_pb2.ListTensorsRequest(prefix=checked_name(prefix)),
            self._attempts(timeout),
        )
        handles: list[Handle] = []
        while True:
            raw = yield from _ask("ListTensors", request.SerializeToString(), attempts)
            page = service_pb2.ListTensorsResponse.FromString(raw)
            handles += map(Handle, page.tensors)
            if not page.next_page_token:
                return handles
            request.page_token = page.next_page_token

    def info(self, timeout: float | None) -> Call[ServerInfo]:
        raw = yield from _ask("GetServerInfo", b"", self._attempts(timeout))
        info = service_pb2.GetServerInfoResponse.FromString(raw)
        devices = [
            DeviceInfo(d.name, d.description, d.memory_limit, d.memory_used, d.fault) for d in info.devices
        ]
        return ServerInfo(info.version, devices, list(info.ops), info.durable, info.read_only)

    def _attempts(self, timeout: float | None) -> Attempts:
        return Attempts(self._timeout if timeout is None else timeout)

    def _run(
        self, program: Program, fields: dict[str, Any], timeout: float | None
    ) -> Call[tuple[service_pb2.RunResponse, list[Array]]]:
        attempts, request, hint = self._attempts(timeout), program.request(fields), hash(program.structure)
        streamed = program.input_bytes > INLINE_BYTES or hint in self._large
        while True:
            try:
                if streamed:
                    download = Download(self.progress)
                    yield Stream(self._upload(request, program), download.feed, attempts.time_left())
                    response, arrays = download.finish()
                    self._remember(hint, sum(array.nbytes for array in arrays))
                    return response, arrays
                raw = yield Unary("Run", request, attempts.time_left())
                if len(raw) > INLINE_BYTES:
                    self._remember(hint, len(raw))
                response = service_pb2.RunResponse.FromString(raw)
                return response, [inline_array(tensor) for tensor in response.outputs]
            except Error as error:
                if error.reason == "REPLY_TOO_LARGE" and not streamed:
                    streamed = True
                else:
                    yield attempts.after(error)

    def _upload(self, request: bytes, program: Program) -> Iterator[bytes]:
        yield _wire.encode_header(request)
        sent = len(request)
        for chunk in program.chunks():
            yield chunk
            sent += len(chunk)
            if self.progress:
                self.progress(min(sent, program.input_bytes), program.input_bytes)

    def _remember(self, hint: int, reply_bytes: int) -> None:
        if len(self._large) >= MAX_HINTS:
            self._large.clear()
        (self._large.add if reply_bytes > INLINE_BYTES else self._large.discard)(hint)


def _ask(method: str, request: bytes, attempts: Attempts) -> Call[bytes]:
    while True:
        try:
            reply: bytes = yield Unary(method, request, attempts.time_left())
            return reply
        except Error as error:
            yield attempts.after(error)


def _program(
    outputs: tuple[Any, ...],
    store: Mapping[str, Any] | None,
    delete: Iterable[str],
    etags: Mapping[str, str] | None,
    device: str | None,
) -> tuple[Program, dict[str, Any]]:
    """The program, and the request's other fields."""
    fields: dict[str, Any] = {}
    writes: list[tuple[Fields, Source]] = []
    if store:
        writes = [((("name", checked_name(name)),), as_source(value)) for name, value in store.items()]
    if delete:
        fields["deletes"] = [delete] if isinstance(delete, str) else list(map(checked_name, delete))
    if store or delete:
        fields["request_id"] = _request_id()
    if etags:
        fields["etags"] = {checked_name(name): etag for name, etag in etags.items()}
    if device:
        fields["device"] = device
    return Program(_leaves(outputs, []), writes), fields


def _leaves(nest: Iterable[Any], found: list[Source]) -> list[Source]:
    for item in nest:
        if isinstance(item, Value):
            found.append(item._source)
        elif isinstance(item, _SEQUENCES):
            _leaves(item, found)
        elif isinstance(item, Mapping):
            _leaves(item.values(), found)
        else:
            found.append(as_source(item))
    return found


def _filled(nest: Any, arrays: Iterator[Array]) -> Any:
    """`nest`, with the next array in place of each leaf."""
    if isinstance(nest, Value):
        return next(arrays)
    if isinstance(nest, _SEQUENCES):
        items = [next(arrays) if type(item) is Value else _filled(item, arrays) for item in nest]
        return items if isinstance(nest, list) else getattr(nest, "_make", tuple)(items)
    if isinstance(nest, Mapping):
        return {key: _filled(item, arrays) for key, item in nest.items()}
    return next(arrays)


def _request_id() -> str:
    return os.urandom(16).hex()


def _duration(ttl: float | datetime.timedelta) -> Message:
    seconds = ttl.total_seconds() if isinstance(ttl, datetime.timedelta) else ttl
    if not 0 <= seconds < 2**63:
        raise InvalidArgument("BAD_TTL", f"ttl is {ttl}; use a number of seconds, or 0 for no expiry")
    whole, nanos = divmod(math.ceil(seconds * 10**9), 10**9)
    return Message([("seconds", whole), ("nanos", nanos)])
