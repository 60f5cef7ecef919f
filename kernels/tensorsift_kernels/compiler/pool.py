"""The queue of specialisations to compile. Child processes do the work, so it never holds our GIL."""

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

MAX_CHILDREN = 8
CHILD_BYTES = 900 << 20  # What the largest kernel takes to compile.
IDLE_SECONDS = 2.0  # A child outlives its work briefly, since starting one costs as much as a compile.
POLL_SECONDS = 0.01


class CompileError(Exception):
    """A kernel could not be compiled or cached."""


@functools.cache
def most_children() -> int:
    """They share the half of the memory that the default budget leaves."""
    return max(1, min(usable_cores(), MAX_CHILDREN, cgroups.memory_limit() // 2 // CHILD_BYTES))


def cached(wanted: Specialisation) -> bytes | None:
    """The cached code, unless it is missing or fails its checksum."""
    try:
        content = wanted.path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:32], content[32:]
    return code if hashlib.sha256(code).digest() == checksum else None


class CompilePool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: collections.deque[Specialisation] = collections.deque()
        self._orders: dict[Specialisation, futures.Future[None]] = {}
        self._children: set[subprocess.Popen[str]] = set()
        self._workers = self._idle = 0

    def submit(self, wanted: Iterable[Specialisation]) -> list[futures.Future[None]]:
        """Queue those that are not cached, and return a future for each of them."""
        return [self._enqueue(one, urgent=False) for one in wanted if cached(one) is None]

    def fetch(self, wanted: Specialisation, launch: Launch | None = None) -> bytes:
        """The machine code. If it is not cached, it jumps the queue and this waits, until cancelled."""
        if (code := cached(wanted)) is not None:
            return code
        order = self._enqueue(wanted, urgent=True)
        while futures.wait([order], POLL_SECONDS).not_done:
            if launch:
                launch.check()
        order.result()
        if (code := cached(wanted)) is None:
            raise CompileError(f"the source of {wanted} has changed since this process started; restart it")
        return code

    def close(self) -> None:
        """Drop the queue and end the children."""
        with self._changed:
            self._queue.clear()
            for child in self._children:
                child.kill()

    def _enqueue(self, wanted: Specialisation, urgent: bool) -> futures.Future[None]:
        with self._changed:
            if wanted not in self._orders:
                self._orders[wanted] = futures.Future()
                self._queue.append(wanted)
            if urgent and wanted in self._queue:
                self._queue.remove(wanted)
                self._queue.appendleft(wanted)
            if len(self._queue) > self._idle and self._workers < most_children():
                self._add_worker()
            self._changed.notify()
            return self._orders[wanted]

    def _add_worker(self) -> None:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "tensorsift_kernels.compiler.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Each target optimises the finished kernel once, so Numba need not optimise its parts.
            env={**os.environ, "NUMBA_OPT": "0"},
            start_new_session=True,  # Ctrl-C is for the parent, which then ends its children.
        )
        self._workers += 1
        self._children.add(child)
        threading.Thread(target=self._work, args=(child,), name="compile", daemon=True).start()

    def _work(self, child: subprocess.Popen[str]) -> None:
        while wanted := self._next(child):
            error = None if cached(wanted) else self._ask(child, wanted)
            with self._changed:
                order = self._orders.pop(wanted)
            if error:
                order.set_exception(CompileError(f"cannot compile {wanted}: {error}"))
            else:
                order.set_result(None)
        child.kill()
        with contextlib.suppress(BrokenPipeError):
            child.communicate()

    def _next(self, child: subprocess.Popen[str]) -> Specialisation | None:
        """The next job, or None once this worker has retired."""
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._queue, IDLE_SECONDS)
            self._idle -= 1
            if self._queue and child.poll() is None:
                return self._queue.popleft()
            self._workers -= 1
            self._children.remove(child)
            if self._queue:
                self._add_worker()
            return None

    @staticmethod
    def _ask(child: subprocess.Popen[str], wanted: Specialisation) -> str | None:
        assert child.stdin
        assert child.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(wanted), file=child.stdin, flush=True)
        answer = child.stdout.readline()
        return json.loads(answer) if answer else f"the compiler ended with status {child.wait()}"


#: The process's one queue, shared by every backend.
COMPILE_POOL = CompilePool()
atexit.register(COMPILE_POOL.close)
