"""The gateway's implementation of `Executor`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from tensorsift.v1 import service_pb2
from tensorsift_kernels import counters
from tensorsift_server.cluster.gateway.coordinator import Coordinator
from tensorsift_server.cluster.gateway.explain import explain
from tensorsift_server.cluster.gateway.manifest import DEVICE, planning_snapshot
from tensorsift_server.cluster.gateway.parked_calls import ParkedCalls
from tensorsift_server.cluster.gateway.part_map import PartMap
from tensorsift_server.cluster.gateway.shard_client import ShardClient
from tensorsift_server.cluster.gateway.sharding import PlanSharding
from tensorsift_server.cluster.gateway.streams import Upload, piped_inputs
from tensorsift_server.cluster.gateway.transaction import ShardTransaction
from tensorsift_server.cluster.protocol import Transport
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.executor import LocalExecutor, StreamedCall
from tensorsift_server.execute.transaction import Guard, Transaction
from tensorsift_server.store.store import Store


class Gateway:
    """The `Executor` of a server that has shards. Not thread-safe: use it from the event loop.

    A call that touches a sharded tensor gets a `Coordinator`. Any other runs as on a single server.
    """

    def __init__(self, pool: DevicePool, store: Store, optimise: bool = True) -> None:
        self._local = LocalExecutor(pool, store, optimise)
        self.pool, self.store, self.engine = pool, store, self._local.engine
        self.shard_clients: list[ShardClient] = []
        self.guard: Guard | None = None
        self._part_map, self._parked = PartMap(store.catalogue), ParkedCalls()

    def connect(self, transports: Sequence[Transport]) -> None:
        """Start a client for each shard. Call it after the store has been restored."""
        self._part_map.restore()
        self.shard_clients = [
            ShardClient(number, transport, self._part_map.expected_parts)
            for number, transport in enumerate(transports)
        ]
        for client in self.shard_clients:
            client.start()

    async def disconnect(self) -> None:
        await asyncio.gather(*(client.stop() for client in self.shard_clients))

    async def run(self, call: Call) -> Result:
        with self.open_stream(call, set()) as stream:
            return await stream.run()

    @contextlib.contextmanager
    def open_stream(self, call: Call, streamed: set[int]) -> Iterator[StreamedCall]:
        with contextlib.closing(self._begin_txn(call.request.deadline)) as shard_txn:
            piped = piped_inputs(call, streamed)
            sinks = {
                slot: Upload(shard_txn, slot, call.inputs[slot].dtype, call.inputs[slot].shape).feed
                for slot in piped
            }
            yield StreamedCall(sinks, functools.partial(self._run, call, shard_txn, piped))

    async def explain(self, call: Call, absent: set[int]) -> service_pb2.ExplainResponse:
        async with Transaction(self.store, call).read_only_snapshot() as snapshot:
            involves_shards = self._involves_shards(call)
            plan = await self.engine.plan(call, planning_snapshot(snapshot), absent)
        if not involves_shards:
            return await self.engine.offload(self.engine.explain, call, plan, snapshot, absent)

        def describe() -> service_pb2.ExplainResponse:
            report = explain(
                plan, PlanSharding(plan, snapshot), len(self.shard_clients), piped_inputs(call, absent)
            )
            return report.response(plan, DEVICE)

        return await self.engine.offload(describe)

    async def maintain(self) -> None:
        """Maintain the store, and delete the parts of the sharded tensors that have expired."""
        await self._local.maintain()
        if names := set(self._part_map.expired()) - self.store.pending_names():
            async with self.store.lock_exclusive(names), self.store.latches.exclusive(names):
                still_expired = names.intersection(self._part_map.expired())
                await self._parked.retain(dict.fromkeys(still_expired))
                self._begin_txn(math.inf).commit(self._part_map.update(still_expired, ()))

    def has_failed_device(self) -> bool:
        return self._local.has_failed_device() or any(
            client.has_failed_device for client in self.shard_clients
        )

    async def remote_devices(self) -> list[service_pb2.DeviceInfo]:
        return list(await asyncio.gather(*(client.device_info() for client in self.shard_clients)))

    def _begin_txn(self, deadline: float) -> ShardTransaction:
        return ShardTransaction(self.shard_clients, self.pool.host.memory, deadline)

    def _involves_shards(self, call: Call) -> bool:
        read, written = call.read_write_set
        return any(name in self._part_map for name in read | written) or any(
            write.sharded for write in call.program.writes
        )

    async def _run(self, call: Call, shard_txn: ShardTransaction, piped: set[int]) -> Result:
        perform = functools.partial(self._perform, shard_txn, piped)
        return await Transaction(self.store, call, self.guard).run(perform, self.pool.host)

    async def _perform(
        self, shard_txn: ShardTransaction, piped: set[int], transaction: Transaction
    ) -> Result | None:
        if not self._involves_shards(transaction.call):
            counters.count("cluster.local_call")
            return await self._local.perform(transaction)
        return await Coordinator(self._local, self._part_map, self._parked, transaction, shard_txn).run(piped)
