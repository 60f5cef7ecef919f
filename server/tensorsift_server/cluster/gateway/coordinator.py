"""Carries out one call that involves the shards.

The call is planned as if its sharded tensors were on the gateway. The nodes with a sharded operand then run
by their sharding rules, and the gateway's own engine computes the rest. Writes use two-phase commit:

1. Each shard whose part changes prepares it, and replies with the etag that the part will have.
2. The gateway commits manifests of those etags, together with its own tensors. That commit is the decision.
3. The shards are told to commit. One that misses the message learns the decision when it is next attached.
"""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tensorsift import Error
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2
from tensorsift_kernels import counters
from tensorsift_server.cluster.expr import Constant, Expr, ShardedValue, Stored, Subprogram
from tensorsift_server.cluster.gateway.interpreter import ShardedInterpreter
from tensorsift_server.cluster.gateway.manifest import (
    DEVICE,
    Manifest,
    ShardedEntry,
    empty_part,
    planning_snapshot,
)
from tensorsift_server.cluster.gateway.parked_calls import ParkedCalls, first_parked_step
from tensorsift_server.cluster.gateway.part_map import PartMap
from tensorsift_server.cluster.gateway.sharding import PlanSharding
from tensorsift_server.cluster.gateway.streams import Download, collect_array, open_outputs
from tensorsift_server.cluster.gateway.transaction import ShardTransaction
from tensorsift_server.cluster.protocol import UploadedPart, input_names
from tensorsift_server.device.device import to_completion
from tensorsift_server.device.scheduler import EXPRESS_BYTES
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.executor import LocalExecutor
from tensorsift_server.execute.interpreter import host_values
from tensorsift_server.execute.reply import IN_PROCESS, ReplyFormat
from tensorsift_server.execute.transaction import Transaction
from tensorsift_server.execute.transfer import chunks, copied_to_host
from tensorsift_server.ir.dtypes import array_of
from tensorsift_server.plan.steps import Plan
from tensorsift_server.store.journal import Commit
from tensorsift_server.store.latches import Reader
from tensorsift_server.store.store import Change

#: The pause between attempts to sync the journal while a decision is in doubt.
RETRY_SECONDS = 1.0
#: A call that waits for shards holds commits up as if it were this many times longer, and is never express.
SHARD_SLOWDOWN = 4


class Coordinator:
    """Runs one call on the gateway and the shards, and coordinates its two-phase commit.

    `transaction` is the call's transaction on the gateway's store, and must have its locks and snapshot.
    """

    def __init__(
        self,
        local: LocalExecutor,
        part_map: PartMap,
        parked: ParkedCalls,
        transaction: Transaction,
        shard_txn: ShardTransaction,
    ) -> None:
        self._engine, self._store, self._host = local.engine, local.store, local.pool.host
        self._part_map, self._parked = part_map, parked
        self._transaction, self._shard_txn = transaction, shard_txn
        self._call = transaction.call
        #: The call's reader, once commits may pass it. It then runs only for work on the gateway.
        self._parked_reader: Reader | None = None

    async def run(self, piped: set[int]) -> Result | None:
        """Compute the call and commit it, as in `Transaction.run`. `piped` has the inputs on the shards."""
        transaction = self._transaction
        plan = await self._engine.plan(self._call, planning_snapshot(transaction.snapshot))
        sharding = PlanSharding(plan, transaction.snapshot)
        is_long_read = transaction.reader and plan.traffic > EXPRESS_BYTES
        parks_from = first_parked_step(plan, sharding) if is_long_read else None
        held = plan.traffic if parks_from is None or plan.parks_from < parks_from else plan.held_traffic
        if not transaction.may_hold(max(SHARD_SLOWDOWN * held, EXPRESS_BYTES + 1)):
            return None
        if parks_from is None:
            return await self._run(plan, sharding, piped, None)
        with self._parked.reading(self._shard_txn, transaction.snapshot):
            return await self._run(plan, sharding, piped, parks_from)

    async def _run(
        self, plan: Plan, sharding: PlanSharding, piped: set[int], parks_from: int | None
    ) -> Result:
        call, program, literals = self._call, plan.program, _literal_slots(self._call)
        interpreter = ShardedInterpreter(
            self._take_sources(plan, piped), self._shard_txn, self._host, self._compute_arrays
        )
        await interpreter.run(plan.steps[:parks_from], sharding, literals)
        if parks_from is not None and (reader := self._transaction.reader):
            self._parked_reader = reader
            reader.park()
            await interpreter.run(plan.steps[parks_from:], sharding, literals)
        outputs = await open_outputs(
            call, self._shard_txn, [interpreter.values[slot] for slot in program.outputs]
        )
        writes = {
            write.name: await interpreter.value_to_store(write, len(plan.types[write.slot].shape))
            for write in program.writes
        }
        interpreter.values.clear()
        remainder = Subprogram(
            [output for output in outputs if not isinstance(output, Download)],
            {name: value for name, value in writes.items() if not isinstance(value, ShardedValue)},
        )
        result, local_changes = await self._run_locally(remainder, call.reply)
        local_outputs = iter(result.outputs)
        result = result._replace(
            outputs=[output if isinstance(output, Download) else next(local_outputs) for output in outputs]
        )
        result.response.device = DEVICE
        try:
            if call.read_write_set.written:
                sharded = {name: value for name, value in writes.items() if isinstance(value, ShardedValue)}
                manifests = await self._prepare_parts(sharded)
                await self._decide(self._all_changes(local_changes, manifests), manifests, result.response)
                await self._shard_txn.wait_for_commits()
        except BaseException:
            result.close()
            raise
        return result

    # Computing

    def _take_sources(self, plan: Plan, piped: set[int]) -> dict[int, ShardedValue | Expr]:
        """The inputs, constants and stored tensors, by slot. The inputs are taken out of the call."""
        inputs, self._call.inputs = self._call.inputs, []
        local_inputs = {slot: view for slot, view in enumerate(inputs) if slot not in piped}
        on_host = host_values(plan, local_inputs, self._host.memory)
        values: dict[int, ShardedValue | Expr] = {
            slot: Constant(array_of(view)) for slot, view in on_host.items()
        }
        partitioning = self._shard_txn.partitioning
        for slot in piped:
            dtype, shape = inputs[slot].dtype, inputs[slot].shape
            holders = partitioning.shards_holding(shape[0])
            parts = [
                UploadedPart(slot) if shard in holders else empty_part(dtype, shape)
                for shard in range(partitioning.shard_count)
            ]
            values[slot] = ShardedValue(dtype, shape, 0, parts)
        for name, slot in plan.program.stored.items():
            entry = self._transaction.snapshot[name]
            values[slot] = (
                entry.sharded_value() if isinstance(entry, ShardedEntry) else Stored(name, entry.etag)
            )
        return values

    async def _compute_arrays(self, exprs: Sequence[Expr]) -> list[Array]:
        """Compute expressions on the gateway, as arrays in host memory that share no stored buffer."""
        result, _ = await self._run_locally(Subprogram(exprs, {}), IN_PROCESS)
        if not result.reader:
            return [array_of(output) for output in result.outputs]  # type: ignore[arg-type]
        try:
            arrays = []
            for output in result.outputs:
                batches = (batch async for _, batch in chunks(result._replace(outputs=[output]), self._host))
                arrays.append(await collect_array(self._host.memory, output, batches))
            return arrays
        finally:
            result.close()

    async def _run_locally(self, subprogram: Subprogram, reply: ReplyFormat) -> tuple[Result, list[Change]]:
        """Run a subprogram on the gateway's engine. Its changes are returned, not committed."""
        snapshot = self._transaction.snapshot
        constants: list[Any] = subprogram.inputs
        program = self._engine.plans.program(subprogram.encoded, input_names(len(constants)))
        # The inputs are copied because execution may overwrite them.
        inputs = [copied_to_host(constant.array, self._host) for constant in constants]
        literals = [constant.literal for constant in constants]
        call = Call(self._call.request, program, inputs, literals, self._call.device, reply)
        names = call.read_write_set.read | call.read_write_set.written
        try:
            used = {name: snapshot[name] for name in names if name in snapshot}
            outcome = await self._engine.run(
                call, await self._engine.plan(call, used), used, self._parked_reader
            )
        except Error as error:
            raise subprogram.relocate(error) from None
        if self._parked_reader:
            self._parked_reader.park()
        return self._transaction.make_result(outcome), outcome.changes

    # Committing

    async def _prepare_parts(self, values: Mapping[str, ShardedValue]) -> dict[str, Manifest]:
        """Phase one: have the shards prepare the parts that change, and return each tensor's new manifest.

        An unchanged part keeps its etag, so a shard with no changed part does not join the commit.
        """
        partitioning = self._shard_txn.partitioning
        etags = {name: [""] * partitioning.shard_count for name in values}
        writes: dict[int, dict[str, Expr]] = {}
        unchanged: set[int] = set()
        for name, value in values.items():
            for shard in partitioning.shards_holding(value.extent):
                if isinstance(part := value.parts[shard], Stored) and part.name == name:
                    etags[name][shard] = part.etag
                    unchanged.add(shard)
                else:
                    writes.setdefault(shard, {})[name] = part
        if skipped := unchanged.difference(writes):
            counters.count("cluster.commit.skipped_shard", len(skipped))
        for shard, part_etags in (await self._shard_txn.prepare(writes)).items():
            for name, etag in part_etags.items():
                etags[name][shard] = etag
        return {
            name: Manifest(value.dtype, value.shape, tuple(etags[name])) for name, value in values.items()
        }

    def _all_changes(self, local_changes: list[Change], manifests: Mapping[str, Manifest]) -> list[Change]:
        """The changes to the gateway's store: a tensor or a manifest for each write, in the call's order."""
        call, host, snapshot = self._call, self._host, self._transaction.snapshot
        changes = {change.name: change for change in local_changes}
        for name, manifest in manifests.items():
            changes[name] = Change(name, manifest.encode(host.memory), host, None, snapshot.get(name))
        return [changes[write.name]._replace(expiry=call.expiry_of(write)) for write in call.program.writes]

    async def _decide(
        self, changes: list[Change], manifests: Mapping[str, Manifest], response: service_pb2.RunResponse
    ) -> None:
        """Phase two: commit the manifests with the gateway's own tensors, then tell the shards to commit.

        It first waits for the running readers of the sharded tensors, and has parked ones' versions retained.
        """
        part_map, shard_txn = self._part_map, self._shard_txn
        entries, patches = await self._store.prepare(changes)
        entries = [
            ShardedEntry.of(entry, manifests[entry.name]) if entry.name in manifests else entry
            for entry in entries
        ]
        names = [name for name in self._call.read_write_set.written if name in manifests or name in part_map]

        async def commit_on_shards() -> None:
            shard_txn.commit(
                part_map.update(names, [entry for entry in entries if isinstance(entry, ShardedEntry)])
            )

        async def record_decision() -> None:
            try:
                await self._transaction.commit(entries, patches, response, commit_on_shards)
            except Error as error:
                if error.reason == "WRITE_IN_DOUBT":
                    await self._resolve_in_doubt()
                raise
            shard_txn.is_decision_recorded = True

        # The commit needs the patches' latches too, and must not wait for them while it holds others.
        async with self._store.latches.exclusive([*names, *patches] if names else ()):
            await self._parked.retain({name: manifests.get(name) for name in names})
            await to_completion(record_decision())

    async def _resolve_in_doubt(self) -> None:
        """Make it safe to abort after the decision's sync has failed, by retrying a commit until one syncs.

        Until then a restart may still find the decision, so the shards must keep what they have prepared.
        """
        while True:
            try:
                return await self._store.commit(
                    Commit([], {}, [], None, {"cluster/probe": secrets.token_bytes(8)})
                )
            except Error:
                await asyncio.sleep(RETRY_SECONDS)


def _literal_slots(call: Call) -> set[int]:
    inputs = {slot for slot, is_literal in enumerate(call.literals) if is_literal}
    return inputs.union(slot for slot, constant in call.program.constants.items() if constant.literal)
