"""Reads the state of a server or a data folder, and models the state that a writer's commits should leave."""

import asyncio
import contextlib
import functools
import shutil
from typing import NamedTuple

import numpy as np

import tensorsift as ts
from tensorsift._calls import _program
from tensorsift.v1 import service_pb2
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.ir.dtypes import array_of
from tensorsift_server.store.disk.journal import DiskJournal
from tensorsift_server.store.store import Store


class Stored(NamedTuple):
    #: The TensorInfo, with the etag and the expiry.
    info: object
    #: None if it is damaged.
    array: object


def request_of(*outputs, store=None, delete=(), etags=None):
    """The request that the SDK would send, request id included, so that a test can repeat it."""
    program, fields = _program(outputs, store, delete, etags, None)
    return service_pb2.RunRequest.FromString(program.request(fields))


def served(server):
    """The state of a running server, read through its API."""

    def array(name):
        with contextlib.suppress(ts.DataLoss):
            return server.client.get(name)

    listed = server.stub.ListTensors(service_pb2.ListTensorsRequest()).tensors
    return {info.name: Stored(info, array(info.name)) for info in listed}


@functools.cache
def local_pool():
    return DevicePool(["cpu"], 1 << 30)


@contextlib.contextmanager
def local_store(folder):
    """A real `Store` on the folder, in this process. The caller must restore it."""
    with contextlib.closing(DiskJournal(folder)) as journal:
        store = Store(journal, local_pool().host.memory)
        try:
            yield store
        finally:
            for entry in list(store.catalogue.listed()):
                store.catalogue.remove(entry.name)


def snapshot_of(store):
    return {
        entry.name: Stored(entry.info(), None if entry.damage else array_of(entry.view).copy())
        for entry in store.catalogue.listed()
    }


def recovered(folder):
    """The state that a server would recover from the folder, without the cost of starting one."""
    with local_store(folder) as store:
        asyncio.run(store.restore(local_pool()))
        return snapshot_of(store)


def after_crashes(disk, rng):
    """Yield the state after a power loss that keeps nothing unsynced, one that keeps some, and a kill."""
    copy = disk.path.with_name("copy")
    yield recovered(disk.copy_after_power_loss(copy))
    yield recovered(disk.copy_after_power_loss(copy, rng))
    shutil.rmtree(copy)
    yield recovered(shutil.copytree(disk.path, copy, ignore=shutil.ignore_patterns("reserve")))


def same_array(found, expected):
    return (
        found is not None
        and (found.dtype, found.shape) == (expected.dtype, expected.shape)
        and found.tobytes() == expected.tobytes()
    )


def same_state(found, expected):
    """Whether two states match. An expected info of None, for a write without a reply, matches any."""
    return found.keys() == expected.keys() and all(
        same_array(found[name].array, array) and info in (None, found[name].info)
        for name, (info, array) in expected.items()
    )


class Ledger:
    """A writer and a model of its tensors. Each step changes several in one commit, and is not idempotent."""

    STEPS = ("update", "append", "shorten", "replace", "toggle")
    WIDTH = 128

    def __init__(self, prefix, seed, rows=200, updated=8):
        self.prefix, self._rng, self._rows, self._updated = prefix, np.random.default_rng(seed), rows, updated
        #: The state after the last acknowledged step, whose request and reply are in `last`.
        self.state, self.last = {}, None
        #: The request that has no answer yet, and the state that it leads to.
        self.pending = self._next = None

    def propose(self, client, step=None):
        step = step or self._rng.choice(self.STEPS, p=[0.65, 0.12, 0.1, 0.03, 0.1])
        table, log, total, extra = (self.prefix + name for name in ("table", "log", "total", "extra"))
        old = {name: stored.array for name, stored in self.state.items()}
        rows, mark = self._numbers((4, self.WIDTH)), self._numbers((1,))
        writes, deletes = {}, []
        count = self._updated if step == "update" else 1 + self._updated // 8
        if not old or step == "replace":
            writes = {table: self._sample_rows(rows, self._rows), log: (mark, mark)}
        else:
            writes[log] = ts.concat([client[log], mark]), np.concatenate([old[log], mark])
        if old and step == "update":
            value, array = self._sample_rows(rows, count)
            at, new = self._rng.choice(len(old[table]), count, replace=False), old[table].copy()
            new[at] += array
            writes[table] = ts.scatter(client[table], at, value, reduce="add"), new
        elif old and step == "append":
            value, array = self._sample_rows(rows, count)
            writes[table] = ts.concat([client[table], value]), np.concatenate([old[table], array])
        elif old and step == "shorten":
            kept, new = max(len(old[table]) - 2 * count, self._updated), old[table].copy()
            new[[0, kept - 1, -1]] = mark
            writes[table] = ts.scatter(client[table], [0, kept - 1, -1], mark)[:kept], new[:kept]
        elif step == "toggle" and extra in old:
            deletes = [extra]
        elif step == "toggle":
            writes[extra] = (self._numbers((20_000,)),) * 2
        writes[total] = mark, mark
        self.expect(writes, deletes)
        self.pending.writes[-1].ttl.seconds = 86_400

    def expect(self, writes, deletes=()):
        """Set the pending request. `writes` has each name's value, and the array that it should then hold."""
        self.pending = request_of(store={name: value for name, (value, _) in writes.items()}, delete=deletes)
        self._next = {name: stored for name, stored in self.state.items() if name not in deletes}
        self._next |= {name: Stored(None, array) for name, (_, array) in writes.items()}

    def send(self, server):
        reply = server.stub.Run(self.pending, timeout=120)
        self.state = self._next | {
            info.name: Stored(info, self._next[info.name].array) for info in reply.writes
        }
        self.last, self.pending = (self.pending, reply), None

    def step(self, server, step=None):
        self.propose(server.client, step)
        self.send(server)

    def check(self, found, may_have_pending=False):
        """Assert that `found` matches the model, and return whether it includes the pending step."""
        own = {name: stored for name, stored in found.items() if name.startswith(self.prefix)}
        if same_state(own, self.state):
            return False
        seen = {name: (info.etag, info.shape, array is not None) for name, (info, array) in own.items()}
        assert may_have_pending, seen
        assert self.pending, seen
        assert same_state(own, self._next), seen
        return True

    def _sample_rows(self, rows, count):
        """Draw `count` of the rows, as a `gather` that keeps the request small, and as the expected array."""
        picks = self._rng.integers(len(rows), size=count)
        return ts.gather(rows, picks), rows[picks]

    def _numbers(self, shape):
        return self._rng.integers(1 << 16, size=shape, dtype=np.int32)
