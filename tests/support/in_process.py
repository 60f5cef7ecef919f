"""An executor in the test's own process, whose allocator, latches and results the test can reach."""

import asyncio
import functools

import numpy as np

import tensorsift as ts
from tensorsift._calls import _program
from tensorsift.v1 import service_pb2
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.execute.executor import LocalExecutor
from tensorsift_server.execute.reply import IN_PROCESS
from tensorsift_server.execute.request import Request
from tensorsift_server.execute.transfer import chunks, copied_to_host
from tensorsift_server.ir.dtypes import NUMPY_DTYPE
from tensorsift_server.rpc.codec import decode
from tensorsift_server.store.journal import MemoryJournal
from tensorsift_server.store.store import Store
from tensorsift_server.telemetry.trace import TRACE

#: Streams every reply, however small.
STREAMED = IN_PROCESS._replace(max_bytes=0)


def in_event_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), 200))

    return run


class InProcess:
    """`put` makes it enough of a client for `Builder`."""

    def __init__(self, backend="cpu", journal=None):
        if backend != "cpu":
            from tests.cuda.backends import cuda_backend

            cuda_backend(backend)  # Loads the driver.
        self.pool = DevicePool(["cpu" if backend == "cpu" else "cuda:0"], 1 << 30)
        self.allocator = self.pool.host.memory
        self.store = Store(journal or MemoryJournal(), self.allocator)
        self.executor = LocalExecutor(self.pool, self.store)

    def call(self, outputs=(), store=None, reply=IN_PROCESS):
        program, fields = _program(outputs, store, (), None, None)
        request = service_pb2.RunRequest.FromString(program.request(fields))
        call, inputs = decode.call_of(
            Request(self.allocator, TRACE.get()), request, self.executor.engine.plans
        )
        for position in decode.add_inputs(call, map(decode.read_input, inputs), self.allocator):
            call.inputs[position] = copied_to_host(program.inputs[position].array, self.pool.host)
        call.reply = reply
        return call

    def put(self, name, array):
        asyncio.run(self.run(store={name: array}))
        return ts.Value(name)

    async def run(self, *outputs, store=None):
        return await self.read(await self.executor.run(self.call(outputs, store)))

    async def read(self, result, between_chunks=None):
        """The arrays of a result, which it then closes."""
        data = [bytearray() for _ in result.outputs]
        async for position, parts in chunks(result, self.pool.host):
            data[position] += b"".join(part.data for part in parts)
            if between_chunks:
                await between_chunks()
        result.close()
        return [
            np.frombuffer(raw, NUMPY_DTYPE[output.dtype]).reshape(output.shape)
            for raw, output in zip(data, result.outputs, strict=True)
        ]

    def peak_and_bound(self, outputs, store):
        """The most of the budget that a call takes, and what `explain` says that it may take."""
        bound = asyncio.run(self.executor.explain(self.call(outputs, store), set())).memory_bytes
        self.allocator.peak = before = self.allocator.used
        asyncio.run(self.run(*outputs, store=store))
        return self.allocator.peak - before, bound
