"""Lets commits pass the long calls that read sharded tensors.

A shard keeps one version of each part, so a commit waits for the calls that may still ask for the old one.
A long call *parks* instead, once all that it has left can overlay before-images. A commit that passes it
first has each shard that will change *retain* the call's version, as a parked reader of that shard's store.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping

from tensorsift_server.cluster.gateway.manifest import Manifest, ShardedEntry
from tensorsift_server.cluster.gateway.sharding import PlanSharding
from tensorsift_server.cluster.gateway.transaction import ShardTransaction
from tensorsift_server.plan.parking import whole_reads
from tensorsift_server.plan.steps import Method, Plan
from tensorsift_server.store.entry import Entry


class ParkedCalls:
    """The calls that may be parked. Not thread-safe: use it from the event loop."""

    def __init__(self) -> None:
        #: The etags of the parts that each call reads, by name.
        self._parts: dict[ShardTransaction, dict[str, tuple[str, ...]]] = {}

    @contextlib.contextmanager
    def reading(self, shard_txn: ShardTransaction, snapshot: Mapping[str, Entry]) -> Iterator[None]:
        """Keep the call's versions of its sharded tensors on the shards, until the block ends."""
        tables = {name: entry for name, entry in snapshot.items() if isinstance(entry, ShardedEntry)}
        self._parts[shard_txn] = {name: table.manifest.parts for name, table in tables.items()}
        try:
            yield
        finally:
            del self._parts[shard_txn]

    async def retain(self, changes: Mapping[str, Manifest | None]) -> None:
        """Have the shards retain what these new manifests, or deletes, replace. Hold the names' latches."""
        waits = []
        for shard_txn, tables in self._parts.items():
            changed = {
                shard
                for name, new in changes.items()
                for shard, etag in enumerate(tables.get(name, ()))
                if etag and not (new and new.parts[shard] == etag)
            }
            for shard in changed:
                etags = {name: parts[shard] for name, parts in tables.items() if parts[shard]}
                waits.append(shard_txn.retain(shard, etags))
        if waits:
            await asyncio.wait(waits)


def first_parked_step(plan: Plan, sharding: PlanSharding) -> int | None:
    """The number of the step at which a call may park, or None if it never may.

    A node's work is put off until something is fetched from its result, so that fetch is what reads a tensor.
    """
    stored = set(plan.program.stored.values())
    if not stored.isdisjoint(plan.program.const_slots):  # Planning reads such a scalar with no images.
        return None
    first, whole = 0, set(whole_reads(plan, stored))
    put_off: set[int] = set()
    for number, step in enumerate(plan.steps):
        if number in whole or not put_off.isdisjoint(step.operands):
            if step.node.position in sharding.rules and step.node.outputs[0] not in sharding.axes:
                first = number + (step.method is not Method.SEARCH)  # A shard parks a search by itself.
            else:
                put_off.update(step.node.outputs)
    return first if put_off.isdisjoint(plan.program.outputs) else None
