"""The executor of a server that has shards. A call that touches no sharded tensor takes the ordinary path."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorsift import Error
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue, Stored, Subprogram
from tensorsift_server.cluster.gateway.explain import explain
from tensorsift_server.cluster.gateway.interpreter import ShardedInterpreter
from tensorsift_server.cluster.gateway.manifest import DEVICE, Manifest, Table, empty_part, prepare_parts
from tensorsift_server.cluster.gateway.part_map import PartMap
from tensorsift_server.cluster.gateway.shard_client import ShardClient
from tensorsift_server.cluster.gateway.sharding import PlanSharding
from tensorsift_server.cluster.gateway.streams import (
    Download,
    Upload,
    collect_array,
    open_outputs,
    piped_inputs,
)
from tensorsift_server.cluster.gateway.transaction import ShardTransaction
from tensorsift_server.cluster.protocol import Transport, UploadedPart, input_names
from tensorsift_server.device.device import to_completion
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.executor import LocalExecutor, StreamedCall
from tensorsift_server.execute.interpreter import host_values
from tensorsift_server.execute.reply import IN_PROCESS, ReplyFormat
from tensorsift_server.execute.transaction import Transaction
from tensorsift_server.execute.transfer import chunks, copied_to_host
from tensorsift_server.ir.dtypes import array_of
from tensorsift_server.plan.program import ReadWriteSet
from tensorsift_server.plan.steps import Plan
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.journal import Commit
from tensorsift_server.store.store import Change, Store

RETRY_SECONDS = 1.0


class Gateway:
    """The `Executor` of a server that has shards."""

    def __init__(self, pool: DevicePool, store: Store, optimise: bool = True) -> None:
        self._local = LocalExecutor(pool, store, optimise)
        self.pool, self.store, self.engine = pool, store, self._local.engine
        self.shard_clients: list[ShardClient] = []
        self._part_map = PartMap(store.catalogue)

    def connect(self, transports: Sequence[Transport]) -> None:
        """To be called once the store has been restored."""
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
        transaction = Transaction(self.store, call)
        await transaction.lock(read_only=True)
        try:
            snapshot, involves_shards = transaction.take_snapshot(), self._involves_shards(call)
            plan = await self.engine.plan(call, for_planning(snapshot), absent)
        finally:
            transaction.unlock()
        if not involves_shards:
            return await self.engine.offload(self.engine.explain, call, plan, snapshot, absent)

        def describe() -> service_pb2.ExplainResponse:
            report = explain(
                plan, plan_sharding(plan, snapshot), len(self.shard_clients), piped_inputs(call, absent)
            )
            return report.response(plan, DEVICE)

        return await self.engine.offload(describe)

    async def maintain(self) -> None:
        await self._local.maintain()
        if names := set(self._part_map.expired()) - self.store.pending_names():
            release = await self.store.lock(ReadWriteSet(frozenset(), frozenset(names)))
            try:
                async with self._part_map.latch(names, exclusive=True):
                    still_expired = names.intersection(self._part_map.expired())
                    self._begin_txn(math.inf).commit(self._part_map.update(still_expired, ()))
            finally:
                release()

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
        read, written = call.read_write_set
        async with self._part_map.latch(
            () if written else read, exclusive=False
        ):  # A writer has locks instead.
            perform = functools.partial(self._perform, shard_txn, piped)
            return await Transaction(self.store, call).run(perform, self.pool.host)

    async def _perform(
        self, shard_txn: ShardTransaction, piped: set[int], transaction: Transaction
    ) -> Result:
        call, snapshot = transaction.call, transaction.snapshot
        if not self._involves_shards(call):
            return await self._local.perform(transaction)
        program, plan = call.program, await self.engine.plan(call, for_planning(snapshot))
        sharding = plan_sharding(plan, snapshot)
        interpreter = ShardedInterpreter(
            self._starting_values(call, plan, snapshot, shard_txn, piped),
            shard_txn,
            self.pool.host,
            lambda exprs: self._arrays(transaction, exprs),
        )
        await interpreter.run(plan, sharding, _literal_slots(call))
        outputs = await open_outputs(call, shard_txn, [interpreter.values[slot] for slot in program.outputs])
        values = {
            write.name: await interpreter.stored_value(write, len(plan.types[write.slot].shape))
            for write in program.writes
        }
        interpreter.values.clear()
        rest = Subprogram(
            [one for one in outputs if not isinstance(one, Download)],
            {name: value for name, value in values.items() if not isinstance(value, ShardedValue)},
        )
        result, changes = await self._locally(transaction, rest, call.reply)
        held = iter(result.outputs)
        result = result._replace(
            outputs=[one if isinstance(one, Download) else next(held) for one in outputs]
        )
        result.response.device = DEVICE
        try:
            if call.read_write_set.written:
                spreads = {name: value for name, value in values.items() if isinstance(value, ShardedValue)}
                manifests = await prepare_parts(shard_txn, spreads)
                changes = self._changes(call, snapshot, changes, manifests)
                await self._decide(shard_txn, transaction, changes, manifests, result.response)
                await shard_txn.wait_for_commits()
        except BaseException:
            if result.pin:
                result.pin.release()
            raise
        return result

    def _starting_values(
        self,
        call: Call,
        plan: Plan,
        snapshot: Mapping[str, Entry],
        shard_txn: ShardTransaction,
        piped: set[int],
    ) -> dict[int, ShardedValue | Expr]:
        inputs, call.inputs = call.inputs, []
        at_hand = {slot: view for slot, view in enumerate(inputs) if slot not in piped}
        on_host = host_values(plan, at_hand, self.pool.host.memory)
        values: dict[int, ShardedValue | Expr] = {
            slot: Constant(array_of(view)) for slot, view in on_host.items()
        }
        for slot in piped:
            dtype, shape = inputs[slot].dtype, inputs[slot].shape
            holders = shard_txn.partitioning.shards_holding(shape[0])
            parts = [
                UploadedPart(slot) if client.number in holders else empty_part(dtype, shape)
                for client in self.shard_clients
            ]
            values[slot] = ShardedValue(dtype, shape, 0, parts)
        for name, slot in plan.program.stored.items():
            entry = snapshot[name]
            values[slot] = entry.sharded_value() if isinstance(entry, Table) else Stored(name, entry.etag)
        return values

    async def _arrays(self, transaction: Transaction, exprs: Sequence[Expr]) -> list[Array]:
        """Compute terms here, as copies in host memory."""
        result, _ = await self._locally(transaction, Subprogram(exprs, {}), IN_PROCESS)
        if not result.pin:
            return [array_of(output) for output in result.outputs]  # type: ignore[arg-type]
        try:
            host, each = self.pool.host, [result._replace(outputs=[output]) for output in result.outputs]
            return [
                await collect_array(
                    host.memory, one.outputs[0], (data async for _, data in chunks(one, host))
                )
                for one in each
            ]
        finally:
            result.pin.release()

    async def _locally(
        self, transaction: Transaction, part: Subprogram, reply: ReplyFormat
    ) -> tuple[Result, list[Change]]:
        call, snapshot = transaction.call, transaction.snapshot
        given: list[Any] = part.inputs
        program = self.engine.plans.program(part.encoded, input_names(len(given)))
        inputs = [copied_to_host(one.array, self.pool.host) for one in given]  # Execution may overwrite them.
        literals = [one.literal for one in given]
        own = Call(call.request, program, inputs, literals, call.device, reply)
        names = own.read_write_set.read | own.read_write_set.written
        try:
            outcome = await self.engine.run(own, {name: snapshot[name] for name in names if name in snapshot})
        except Error as error:
            raise part.relocate(error) from None
        return transaction.make_result(outcome), outcome.changes

    def _changes(
        self,
        call: Call,
        snapshot: Mapping[str, Entry],
        whole: list[Change],
        manifests: Mapping[str, Manifest],
    ) -> list[Change]:
        """One for each write, in order."""
        host, changes = self.pool.host, {change.name: change for change in whole}
        for name, manifest in manifests.items():
            changes[name] = Change(name, manifest.encode(host.memory), host, None, snapshot.get(name))
        return [changes[write.name]._replace(expiry=call.expiry_of(write)) for write in call.program.writes]

    async def _decide(
        self,
        shard_txn: ShardTransaction,
        transaction: Transaction,
        changes: list[Change],
        manifests: Mapping[str, Manifest],
        response: service_pb2.RunResponse,
    ) -> None:
        """Commit the manifests together with the gateway's own tensors, once their readers have left."""
        entries, patches = await self.store.prepare(changes)
        entries = [Table.of(one, manifests[one.name]) if one.name in manifests else one for one in entries]
        written = transaction.call.read_write_set.written
        names = [name for name in written if name in manifests or name in self._part_map]

        async def tell_shards() -> None:
            shard_txn.commit(self._part_map.update(names, [one for one in entries if isinstance(one, Table)]))

        async def record() -> None:
            try:
                await transaction.commit(entries, patches, response, tell_shards)
            except Error as error:
                if error.reason == "WRITE_IN_DOUBT":
                    await self._rule_out()
                raise
            shard_txn.is_decision_recorded = True

        async with self._part_map.latch(names, exclusive=True):
            await to_completion(record())

    async def _rule_out(self) -> None:
        """A restart may find a commit whose sync failed, until a later one succeeds. So until then, the
        shards must keep what they have prepared for it."""
        while True:
            try:
                return await self.store.commit(
                    Commit([], {}, [], None, {"cluster/probe": secrets.token_bytes(8)})
                )
            except Error:
                await asyncio.sleep(RETRY_SECONDS)


def for_planning(snapshot: Mapping[str, Entry]) -> dict[str, Entry]:
    """The snapshot, with each sharded tensor's type in place of its manifest's."""
    return {
        name: entry.planning_entry() if isinstance(entry, Table) else entry
        for name, entry in snapshot.items()
    }


def _literal_slots(call: Call) -> set[int]:
    inputs = {slot for slot, is_literal in enumerate(call.literals) if is_literal}
    return inputs.union(slot for slot, constant in call.program.constants.items() if constant.literal)


def plan_sharding(plan: Plan, snapshot: Mapping[str, Entry]) -> PlanSharding:
    return PlanSharding(plan, {name for name, entry in snapshot.items() if isinstance(entry, Table)})
