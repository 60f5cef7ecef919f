"""An LRU cache of programs and plans, so that a repeated call skips parsing and planning."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any

import cachetools

from tensorsift_kernels import counters
from tensorsift_server.plan.planner import make_plan, rebind
from tensorsift_server.plan.program import Program
from tensorsift_server.plan.steps import Plan, Source

CACHE_BYTES = 32 << 20
LARGEST_BYTES = CACHE_BYTES // 4


class PlanCache:
    """Programs by their bytes, and plans by their program and sources. Thread-safe.

    A plan's key leaves out the first extent of each stored tensor, so one plan serves a table as it grows.
    """

    def __init__(self, optimise: bool = True) -> None:
        self._optimise = optimise
        self._lock = threading.Lock()
        self._recent: cachetools.LRUCache[Any, Any] = cachetools.LRUCache(CACHE_BYTES, _size_of)

    def program(self, encoded: bytes, input_names: tuple[str, ...]) -> Program:
        program: Program | None = self._get((encoded, input_names))
        if program is None:
            program = Program(encoded, input_names)
            self._put((encoded, input_names), program)
        else:
            counters.count("program.cached")
        return program

    def find(self, program: Program, sources: Mapping[int, Source]) -> Plan | None:
        """The cached plan, if it needs no work at all."""
        return _if_bound(self._get(_key(program, sources)), sources)

    def plan(self, program: Program, sources: Mapping[int, Source]) -> Plan:
        """The cached plan, rebound if a stored tensor's length has changed, or else a new one."""
        cached = self._get(key := _key(program, sources))
        if plan := _if_bound(cached, sources):
            return plan
        if cached and (plan := rebind(cached, sources)):
            counters.count("plan.rebound")
        else:
            plan = make_plan(program, sources, self._optimise)
        self._put(key, plan)
        return plan

    def _get(self, key: Hashable) -> Any:
        with self._lock:
            try:  # `get` would hash the key twice.
                return self._recent[key]
            except KeyError:
                return None

    def _put(self, key: Hashable, item: Program | Plan) -> None:
        if _size_of(item) <= LARGEST_BYTES:
            with self._lock:
                self._recent[key] = item


def _key(program: Program, sources: Mapping[int, Source]) -> Hashable:
    parts: dict[int, Hashable] = dict(sources)
    for slot in program.stored.values():
        (dtype, shape), _, const_value = sources[slot]
        parts[slot] = dtype, len(shape), shape[1:], const_value
    return program, *parts.values()


def _if_bound(plan: Plan | None, sources: Mapping[int, Source]) -> Plan | None:
    """The plan, if it was made for these lengths of the stored tensors."""
    if plan is None:
        return None
    for slot in plan.program.stored.values():
        if plan.types[slot] != sources[slot].type:
            return None
    counters.count("plan.cached")
    return plan


def _size_of(item: Program | Plan) -> int:
    return (item.program if isinstance(item, Plan) else item).nbytes
