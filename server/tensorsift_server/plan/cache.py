"""Keeps recent programs and plans, so that a repeated call skips parsing and planning."""

import threading
from collections.abc import Mapping
from typing import Any

import cachetools

from tensorsift_server.plan.planner import make_plan
from tensorsift_server.plan.program import Program
from tensorsift_server.plan.steps import Plan, Source

CACHE_BYTES = 32 << 20
LARGEST_BYTES = CACHE_BYTES // 4


class PlanCache:
    """Any thread may use it."""

    def __init__(self, optimise: bool = True) -> None:
        self._optimise = optimise
        self._lock = threading.Lock()
        self._recent: cachetools.LRUCache[Any, Any] = cachetools.LRUCache(CACHE_BYTES, _size_of)

    def program(self, encoded: bytes, input_names: tuple[str, ...]) -> Program:
        with self._lock:
            program: Program | None = self._recent.get((encoded, input_names))
        if program is None:
            program = Program(encoded, input_names)
            self._keep((encoded, input_names), program)
        return program

    def find(self, program: Program, sources: Mapping[int, Source]) -> Plan | None:
        """Shapes are part of the key, so a hit also skips inference."""
        with self._lock:
            try:  # `get` would hash the key once more.
                return self._recent[program, *sources.values()]  # type: ignore[no-any-return]
            except KeyError:
                return None

    def plan(self, program: Program, sources: Mapping[int, Source]) -> Plan:
        if (plan := self.find(program, sources)) is None:
            plan = make_plan(program, sources, self._optimise)
            self._keep((program, *sources.values()), plan)
        return plan

    def _keep(self, key: Any, item: Program | Plan) -> None:
        if _size_of(item) <= LARGEST_BYTES:
            with self._lock:
                self._recent[key] = item


def _size_of(item: Program | Plan) -> int:
    return (item.program if isinstance(item, Plan) else item).nbytes
