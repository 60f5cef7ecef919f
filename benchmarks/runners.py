"""The ways to run a case: its kernels in this process, or a whole call to a server."""

import asyncio
import collections
import contextlib
import functools
import secrets
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

import tensorsift as ts
from benchmarks.case import Case
from benchmarks.data import Data, empty
from benchmarks.timing import Contenders
from tensorsift._calls import _program
from tensorsift._shared.dtypes import Array
from tensorsift._shared.wire import flat_bytes
from tensorsift.torch import as_tensor
from tensorsift.v1 import service_pb2
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View
from tensorsift_server.device.allocator import Lease
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.execute.engine import Engine
from tensorsift_server.execute.interpreter import Interpreter
from tensorsift_server.execute.request import Request
from tensorsift_server.execute.search import Search, search_together
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY, array_of
from tensorsift_server.rpc.codec import decode
from tensorsift_server.store.derived_builder import DerivedBuilder
from tensorsift_server.store.journal import MemoryJournal
from tensorsift_server.store.store import Store
from tensorsift_server.telemetry.trace import TRACE

MEMORY_BYTES = psutil.virtual_memory().total // 3
SOCKET = Path(tempfile.gettempdir()) / f"tensorsift-{secrets.token_hex(8)}"  #: That of `server`.


class InProcess:
    """Plans a case as a server would, and then runs only its steps, on the calling thread."""

    def __init__(self, device: str = "cpu") -> None:
        self.pool = DevicePool([device], MEMORY_BYTES)
        self.device = self.pool.devices[0]
        self._store = Store(MemoryJournal(), self.pool.host.memory)
        self._engine = Engine(self.pool, DerivedBuilder(self._store))

    def checked(self, case: Case) -> tuple[Callable[[], list[View]], int]:
        """The case's kernels, whose results have been verified, and their traffic in bytes."""
        self.device.memory.trim()
        run, cx = (
            self._prepared(case),
            Context(self.device.backend, self.device.memory, self.pool.host.memory),
        )
        return run, case.verify(list(map(array_of if self.device is self.pool.host else cx.download, run())))

    def copies(self, traffic: int) -> Contenders:
        """Ways to copy random bytes with this much traffic. The fastest is the copy limit."""
        source = Data("copy").values(traffic // 2, "uint8")
        target = empty(source.shape, source.dtype)
        operands = Launch(self.device.memory), self._view(source), self._view(target)

        def streaming() -> None:
            self.device.backend.copy(*operands)
            self.device.backend.synchronize()

        return {
            "streaming copy": streaming,
            "plain copy": functools.partial(as_tensor(target).copy_, as_tensor(source)),
        }

    def _prepared(self, case: Case) -> Callable[[], list[View]]:
        device, host = self.device, self.pool.host
        program, fields = _program((), case.results(), (), None, None)
        message = service_pb2.RunRequest.FromString(program.request(fields))
        call, listed = decode.call_of(Request(host.memory, TRACE.get()), message, self._engine.plans)
        decode.add_inputs(call, map(decode.read_input, listed), host.memory)
        snapshot = {
            name: self._store.new_entry(name, self._view(array), device, "", None)
            for name, array in case.stored().items()
        }
        literals, plan = call.inputs, asyncio.run(self._engine.plan(call, snapshot))

        def run() -> list[View]:
            call.inputs = literals
            call.request.release()
            interpreter = Interpreter(call, plan, snapshot, device, host, None)
            while ended := interpreter.run_stage():
                if isinstance(ended, Search):  # No derived structure is ever built.
                    search_together(interpreter.cx, [ended])
            device.backend.synchronize()
            return [change.value for change in interpreter.outcome.changes]

        return run

    def _view(self, array: Array) -> View:
        """On the CPU it shares the array's memory, so that kernels and peers find the same lines cached."""
        dtype = DTYPE_OF_NUMPY[array.dtype]
        if self.device is self.pool.host:
            assert array.flags.c_contiguous
            block = SimpleNamespace(address=array.ctypes.data, array=array)
            return View(Lease(collections.deque(), block, array.nbytes), dtype, array.shape)
        view = self.device.memory.empty(dtype, array.shape)
        self.device.backend.upload(flat_bytes(array), view)
        return view


@functools.cache
def in_process() -> InProcess:
    return InProcess()


@functools.cache
def server() -> ts.Client:
    """A memory-only server, which ends with this process. The client uses its local socket."""
    return ts.local("--device", "cpu", "--memory", f"{MEMORY_BYTES >> 20}MiB", "--socket", SOCKET)


@contextlib.contextmanager
def remote(case: Case) -> Iterator[Contenders]:
    """Whole calls on stored inputs: "call" leaves the results on the server, and "fetched" returns them.

    Both use the local socket. "tcp" fetches over loopback.
    """
    c, tcp = server(), ts.connect(server().address)
    for name, array in case.stored().items():
        c.put(name, array)
    calls = {
        "call": lambda: c.run(store=case.results()),
        "fetched": lambda: c.run(list(case.results().values())),
        "tcp": lambda: tcp.run(list(case.results().values())),
    }
    calls["call"]()
    case.verify(calls["tcp"]())
    case.verify(fetched := calls["fetched"]())
    for name, result in zip(case.results(), fetched, strict=True):
        assert np.array_equal(flat_bytes(c.get(name)), flat_bytes(result)), "the stored result differs"
    del fetched
    with tcp:
        yield calls
    c.run(delete=[*case.stored(), *case.results()])
