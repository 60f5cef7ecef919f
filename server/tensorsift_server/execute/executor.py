"""The interface through which transports run calls, and its implementation for a single server."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from tensorsift.v1 import service_pb2
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.execute.call import Call, Result, Sink
from tensorsift_server.execute.engine import Engine
from tensorsift_server.execute.row_writes import patch_rows
from tensorsift_server.execute.transaction import Guard, Transaction
from tensorsift_server.store.derived_builder import DerivedBuilder
from tensorsift_server.store.store import Store


class StreamedCall(NamedTuple):
    """A call whose inputs or outputs travel in chunks."""

    #: By position: a consumer for each streamed input that this process does not keep.
    sinks: Mapping[int, Sink]
    #: Runs the call, once every input has arrived.
    run: Callable[[], Awaitable[Result]]


class Executor(Protocol):
    """Runs calls against stored tensors. Not thread-safe: use it from the event loop."""

    pool: DevicePool
    store: Store
    engine: Engine
    #: Checks each call's writes, under its locks.
    guard: Guard | None

    async def run(self, call: Call) -> Result:
        """Run the call on one snapshot, and commit its writes atomically."""

    def open_stream(self, call: Call, streamed: set[int]) -> AbstractContextManager[StreamedCall]:
        """Begin a call whose `streamed` inputs are still to come. Read its outputs before leaving."""

    async def explain(self, call: Call, absent: set[int]) -> service_pb2.ExplainResponse:
        """Describe how the call would run. `absent` has the positions of inputs that came without data."""

    async def maintain(self) -> None:
        """Do periodic work, such as deleting expired tensors. Call it about once a second."""

    def has_failed_device(self) -> bool:
        """Whether a device has failed, so that only a restart brings back every tensor."""

    async def remote_devices(self) -> list[service_pb2.DeviceInfo]:
        """The devices that it uses in other processes."""


class LocalExecutor:
    """The `Executor` of a server whose tensors are all in its own process."""

    def __init__(self, pool: DevicePool, store: Store, optimise: bool = True) -> None:
        self.pool = pool
        self.store = store
        self.engine = Engine(pool, DerivedBuilder(store), optimise)
        self.guard: Guard | None = None

    async def run(self, call: Call) -> Result:
        return await Transaction(self.store, call, self.guard).run(self.perform, self.pool.host)

    async def perform(self, transaction: Transaction) -> Result | None:
        """Compute and commit a call whose transaction has its snapshot. See `Transaction.run`."""
        call, snapshot = transaction.call, transaction.snapshot
        if call.row_writes:
            outcome = await patch_rows(call, snapshot, self.pool.host)
        else:
            plan = await self.engine.plan(call, snapshot)
            if not transaction.may_hold(self.engine.held_traffic(call, plan, snapshot)):
                return None
            outcome = await self.engine.run(call, plan, snapshot, transaction.reader)
        result = transaction.make_result(outcome)
        if call.program.writes or call.program.deletes:
            try:
                call.request.trace.enter("commit")
                await transaction.commit(*await self.store.prepare(outcome.changes), result.response)
            except BaseException:
                result.close()
                raise
        return result

    def open_stream(self, call: Call, streamed: set[int]) -> AbstractContextManager[StreamedCall]:
        return nullcontext(StreamedCall({}, functools.partial(self.run, call)))

    async def explain(self, call: Call, absent: set[int]) -> service_pb2.ExplainResponse:
        async with Transaction(self.store, call).read_only_snapshot() as snapshot:
            plan = await self.engine.plan(call, snapshot, absent)
        return await self.engine.offload(self.engine.explain, call, plan, snapshot, absent)

    async def maintain(self) -> None:
        await self.store.maintain()

    def has_failed_device(self) -> bool:
        return any(device.fault for device in self.pool)

    async def remote_devices(self) -> list[service_pb2.DeviceInfo]:
        return []
