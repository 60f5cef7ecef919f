"""Keeps the event loop awake between the calls of one local caller that makes them back to back.

Sleeping and waking take a sixth of such a call's time. The loop serves everything else as usual meanwhile.
"""

import asyncio
import time

from tensorsift_kernels.scheduling import usable_cores
from tensorsift_server.device.device import Device

SPIN_SECONDS = 100e-6


class Spinner:
    """Not thread-safe: use it from the event loop."""

    def __init__(self, host: Device) -> None:
        self._loop, self._host, self._has_spare_core = asyncio.get_running_loop(), host, usable_cores() > 1
        self._caller, self._replied, self._until, self._is_spinning = 0, 0.0, 0.0, False

    def after_reply(self, caller: int, arrived: float) -> None:
        """Spin if that would have caught this message, unless other callers or jobs may need the core."""
        is_back_to_back = caller == self._caller and arrived < self._replied + SPIN_SECONDS
        self._caller, self._replied, self._until = caller, time.monotonic(), 0.0
        if is_back_to_back and self._has_spare_core and not any(self._host.queued):
            self._until = self._replied + SPIN_SECONDS
            if not self._is_spinning:
                self._spin()

    def _spin(self) -> None:
        self._is_spinning = time.monotonic() < self._until
        if self._is_spinning:
            self._loop.call_soon(self._spin)
