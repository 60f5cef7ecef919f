"""Lets a long download go on reading a stored buffer after its call has given up its locks."""

from collections.abc import Iterable

from tensorsift_kernels.view import Buffer


class Pin:
    """While it is held, a patch goes into a copy of these buffers, and they are never remapped.

    A commit that has been recorded cannot fail. If it finds no memory for the copy it revokes the pin, so
    the holder must look at `revoked` after reading, and drop what it has read if that is set.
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
    """For the event loop's thread alone. A pin may be taken only by a call that holds its snapshot."""

    def __init__(self) -> None:
        self.held: dict[Buffer, set[Pin]] = {}

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self.held

    def take(self, buffers: Iterable[Buffer]) -> Pin:
        return Pin(self, buffers)

    def revoke(self, buffer: Buffer) -> None:
        for pin in self.held.get(buffer, ()):
            pin.revoked = True
