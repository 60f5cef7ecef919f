"""The pool of compiler processes. Compiling in other processes keeps this one's GIL free."""

import atexit
import collections
import contextlib
import functools
import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent import futures

from tensorsift_kernels import cgroups
from tensorsift_kernels.compiler.specialisation import Specialisation
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.scheduling import usable_cores

MAX_WORKERS = 8
WORKER_BYTES = 900 << 20  # The memory needed to compile the largest kernel.
IDLE_SECONDS = 2.0  # How long an idle worker is kept: starting one costs as much as a compile.
POLL_SECONDS = 0.01


class CompileError(Exception):
    """A kernel could not be compiled or cached."""


@functools.cache
def max_workers() -> int:
    """The limit on workers. Together they must fit in the half of memory that the default budget leaves."""
    return max(1, min(usable_cores(), MAX_WORKERS, cgroups.memory_limit() // 2 // WORKER_BYTES))


def read_cached(spec: Specialisation) -> bytes | None:
    """The cached code, unless it is missing or fails its checksum."""
    try:
        content = spec.path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:32], content[32:]
    return code if hashlib.sha256(code).digest() == checksum else None


class CompilePool:
    """A queue of specialisations to compile into the cache, and the worker processes that serve it.

    Workers start on demand and exit when idle. A thread feeds each one. Thread-safe.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: collections.deque[Specialisation] = collections.deque()
        self._futures: dict[Specialisation, futures.Future[None]] = {}
        self._workers: set[subprocess.Popen[str]] = set()
        self._worker_count = self._idle = 0

    def submit(self, specs: Iterable[Specialisation]) -> list[futures.Future[None]]:
        """Queue the specialisations that are not cached, and return a future for each of those."""
        return [self._enqueue(spec, urgent=False) for spec in specs if read_cached(spec) is None]

    def fetch(self, spec: Specialisation, launch: Launch | None = None) -> bytes:
        """The machine code of `spec`.

        If it is not cached, compile it ahead of the queue and wait. Cancelling `launch` ends the wait.
        """
        if (code := read_cached(spec)) is not None:
            return code
        future = self._enqueue(spec, urgent=True)
        if launch:
            with launch.idle():
                while futures.wait([future], POLL_SECONDS).not_done:
                    launch.check()
        future.result()
        if (code := read_cached(spec)) is None:
            raise CompileError(f"the source of {spec} has changed since this process started; restart it")
        return code

    def close(self) -> None:
        """Clear the queue and kill the workers."""
        with self._changed:
            self._queue.clear()
            for worker in self._workers:
                worker.kill()

    def _enqueue(self, spec: Specialisation, urgent: bool) -> futures.Future[None]:
        with self._changed:
            if spec not in self._futures:
                self._futures[spec] = futures.Future()
                self._queue.append(spec)
            if urgent and spec in self._queue:
                self._queue.remove(spec)
                self._queue.appendleft(spec)
            if len(self._queue) > self._idle and self._worker_count < max_workers():
                self._add_worker()
            self._changed.notify()
            return self._futures[spec]

    def _add_worker(self) -> None:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "tensorsift_kernels.compiler.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Each target optimises the whole kernel once, so Numba need not optimise its helpers.
            env={**os.environ, "NUMBA_OPT": "0"},
            start_new_session=True,  # Ctrl-C reaches only the parent, which then kills its workers.
        )
        self._worker_count += 1
        self._workers.add(worker)
        threading.Thread(target=self._feed_worker, args=(worker,), name="compile", daemon=True).start()

    def _feed_worker(self, worker: subprocess.Popen[str]) -> None:
        while spec := self._next_job(worker):
            error = None if read_cached(spec) else self._request_compile(worker, spec)
            with self._changed:
                future = self._futures.pop(spec)
            if error:
                future.set_exception(CompileError(f"cannot compile {spec}: {error}"))
            else:
                future.set_result(None)
        worker.kill()
        with contextlib.suppress(BrokenPipeError):
            worker.communicate()

    def _next_job(self, worker: subprocess.Popen[str]) -> Specialisation | None:
        """The next job, or None if the worker has died or been idle too long. It then leaves the pool."""
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._queue, IDLE_SECONDS)
            self._idle -= 1
            if self._queue and worker.poll() is None:
                return self._queue.popleft()
            self._worker_count -= 1
            self._workers.remove(worker)
            if self._queue:
                self._add_worker()
            return None

    @staticmethod
    def _request_compile(worker: subprocess.Popen[str], spec: Specialisation) -> str | None:
        """Have `worker` compile `spec`. Returns an error message, or None on success."""
        assert worker.stdin
        assert worker.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(spec), file=worker.stdin, flush=True)
        reply = worker.stdout.readline()
        return json.loads(reply) if reply else f"the compiler ended with status {worker.wait()}"


#: The process's only pool, shared by every backend.
COMPILE_POOL = CompilePool()
atexit.register(COMPILE_POOL.close)
