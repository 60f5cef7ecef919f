"""Pins, which let a long download keep reading stored buffers after its call has released its locks."""

from collections.abc import Iterable

from tensorsift_kernels.view import Buffer


class Pin:
    """Makes buffers copy-on-write until `release`: a patch goes into a copy, and they are never remapped.

    A commit that has been recorded cannot fail. If it cannot make the copy it revokes the pin, so the holder
    must check `revoked` after reading, and discard what it has read if that is set.
    """

    def __init__(self, pins: "Pins", buffers: Iterable[Buffer]) -> None:
        self.revoked = False
        self._held = pins.held
        self._buffers = set(buffers)
        for buffer in self._buffers:
            self._held.setdefault(buffer, set()).add(self)

    def release(self) -> None:
        while self._buffers:
            buffer = self._buffers.pop()
            self._held[buffer].remove(self)
            if not self._held[buffer]:
                del self._held[buffer]


class Pins:
    """The pins on each buffer. Not thread-safe: use it from the event loop.

    A call may take a pin only while it holds the locks of its snapshot.
    """

    def __init__(self) -> None:
        self.held: dict[Buffer, set[Pin]] = {}

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self.held

    def take(self, buffers: Iterable[Buffer]) -> Pin:
        return Pin(self, buffers)

    def revoke(self, buffer: Buffer) -> None:
        for pin in self.held.get(buffer, ()):
            pin.revoked = True
