"""A real gateway and real shards in this process, without Ray, whose transports can fail at any message."""

import asyncio
import collections
import contextlib
import functools
import pickle
import threading

import tensorsift as ts
from tensorsift_server.cluster.gateway import startup
from tensorsift_server.cluster.gateway.executor import Gateway
from tensorsift_server.cluster.shard.server import Shard
from tensorsift_server.device.device import to_completion
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.rpc.auth import Access
from tensorsift_server.rpc.server import Server
from tensorsift_server.store.disk.journal import DiskJournal
from tensorsift_server.store.journal import MemoryJournal
from tensorsift_server.store.store import Store


class SimulatedTransport:
    """A `Transport` that owns its shard. Messages are pickled, so the two sides share no objects."""

    def __init__(self, settings):
        self._settings, self._shard, self._handling = settings, None, set()
        #: While true, the shard is not started again after a crash.
        self.stays_down = False
        #: By (method, "before" or "after"): a coroutine function to await once, at that point.
        self.traps = {}
        #: How many messages of each method have been sent.
        self.sent = collections.Counter()

    async def send(self, session, method, *arguments):
        self.sent[method] += 1
        arguments = _pickle_round_trip(arguments)
        await self._fire_trap(method, "before")
        if not self._shard and not self.stays_down:
            self._shard = Shard(self._settings, DevicePool(["cpu"], self._settings.memory))
        shard = self._shard
        if shard:
            task = asyncio.create_task(shard.handle(session, method, *arguments), name=method)
            self._handling.add(task)
            task.add_done_callback(self._handling.discard)
            await asyncio.wait([task])
            await self._fire_trap(method, "after")
        if not shard or shard is not self._shard:
            raise ts.Unavailable("SHARD_UNAVAILABLE", "it has crashed")
        return _pickle_round_trip(task.result())

    async def crash(self):
        """End the shard as if it had died. Its prepared transactions stay on disk, unresolved."""
        shard, self._shard = self._shard, None
        if shard:
            stayed_down, self.stays_down = self.stays_down, True
            await to_completion(self._end(shard))  # A gateway that stops cancels the trap that called this.
            self.stays_down = stayed_down

    async def _end(self, shard):
        """Close the shard once no message uses its folder. A cancelled `attach` could leave that locked."""
        for task in self._handling:
            if task.get_name() != "attach":
                task.cancel()
        await asyncio.gather(*self._handling, return_exceptions=True)
        await shard.close()

    async def lose_message(self):
        raise ts.Unavailable("SHARD_UNAVAILABLE", "the message was lost")

    async def _fire_trap(self, *point):
        if trap := self.traps.pop(point, None):
            await trap()


def _pickle_round_trip(message):
    return pickle.loads(pickle.dumps(message))


@functools.cache
def _loop():
    """The event loop of every simulated cluster. gRPC prefers a single loop in a process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class SimulatedCluster:
    """A gateway on a loopback port, with a `client` of it and the `transports` to its shards."""

    def __init__(self, shards, data_dir=None, memory=1 << 30, optimise=True):
        self._running = contextlib.AsyncExitStack()
        try:
            self.run_on_loop(self._start(startup.ClusterSettings(shards, data_dir, memory, optimise)))
        except BaseException:
            self.close()
            raise

    def run_on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()

    async def _start(self, settings):
        pool, self.transports = DevicePool(["cpu"], settings.memory), []
        journal = DiskJournal(settings.data_dir) if settings.data_dir else MemoryJournal()
        self._running.callback(journal.close)
        self.gateway = Gateway(pool, Store(journal, pool.host.memory), settings.optimise)

        def start(shards):
            self.transports = list(map(SimulatedTransport, shards))
            return contextlib.nullcontext(self.transports)

        self._running.push_async_callback(
            lambda: asyncio.gather(*(transport.crash() for transport in self.transports))
        )
        await self._running.enter_async_context(startup.run_cluster(self.gateway, settings, start))
        await startup.wait_for_shards(self.gateway, asyncio.Event())
        server = Server(self.gateway, Access(None, read_only=False))
        self.address = f"127.0.0.1:{server.bind('127.0.0.1:0', None)}"
        self.url = f"http://127.0.0.1:{server.bind_http('127.0.0.1', 0, None, [])}"
        await server.start()
        self._running.push_async_callback(server.stop)
        self.client = self._running.enter_context(ts.connect(self.address))

    def close(self):
        self.run_on_loop(self._running.aclose())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
