"""Shared and exclusive locks on names, for the tasks of one event loop."""

import asyncio
import collections
from collections.abc import Sequence

#: A name, and whether it is wanted exclusively.
Claim = tuple[str, bool]

_EXCLUSIVE = -1


class NameLocks:
    """A readers-writer lock for each name.

    Waiters are served in order of arrival, so neither readers nor writers starve. An unlocked name takes no
    memory.
    """

    def __init__(self) -> None:
        #: The number of shared holders, or `_EXCLUSIVE`.
        self._holders: dict[str, int] = {}
        self._waiting: dict[str, collections.deque[tuple[bool, asyncio.Future[None]]]] = {}

    async def acquire(self, claims: Sequence[Claim]) -> None:
        """Acquire all of `claims` or, if cancelled, none. They must be sorted, to rule out deadlock."""
        for taken, (name, exclusive) in enumerate(claims):
            if name not in self._waiting and self._try_acquire(name, exclusive):
                continue
            turn = asyncio.get_running_loop().create_future()
            self._waiting.setdefault(name, collections.deque()).append((exclusive, turn))
            try:
                await turn
            except asyncio.CancelledError:
                self.release(claims[: taken + (not turn.cancelled())])
                self._wake(name)
                raise

    def release(self, claims: Sequence[Claim]) -> None:
        for name, _ in claims:
            if self._holders[name] > 1:
                self._holders[name] -= 1
            else:
                del self._holders[name]
                self._wake(name)

    def is_locked(self, name: str) -> bool:
        return name in self._holders

    def _try_acquire(self, name: str, exclusive: bool) -> bool:
        holders = self._holders.get(name, 0)
        if holders == _EXCLUSIVE or (holders and exclusive):
            return False
        self._holders[name] = _EXCLUSIVE if exclusive else holders + 1
        return True

    def _wake(self, name: str) -> None:
        waiting = self._waiting.get(name)
        while waiting and (waiting[0][1].cancelled() or self._try_acquire(name, waiting[0][0])):
            _, turn = waiting.popleft()
            if not turn.cancelled():
                turn.set_result(None)
        if not waiting:
            self._waiting.pop(name, None)
