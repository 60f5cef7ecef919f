"""The frames of the local socket: a kind in one byte, a big-endian length in four, and that many bytes."""

import struct

from tensorsift._errors import InvalidArgument
from tensorsift._shared.wire import MAX_MESSAGE_BYTES

#: The kinds. The server's last frame holds a `google.rpc.Status`, which is empty on success.
MESSAGE, END = 0, 1
HEAD = struct.Struct(">BI")
MAX_SHARED_BYTES = 16 << 30  # The largest shared memory that the server maps.


def frame(body: bytes, kind: int = MESSAGE) -> bytes:
    return HEAD.pack(kind, len(body)) + body


class FrameReader:
    """Splits a connection's bytes into frames."""

    def __init__(self) -> None:
        #: The bytes after the last whole frame, and how many they must come to before the next is whole.
        self.buffered, self.wanted = 0, HEAD.size
        self._parts: list[bytes] = []

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        """The kind and body of each frame that these bytes complete. Raises at a head that is not valid."""
        size = len(data) - HEAD.size
        if not self.buffered and 0 <= size <= MAX_MESSAGE_BYTES and HEAD.unpack_from(data) == (MESSAGE, size):
            return [(MESSAGE, data[HEAD.size :])]  # A lone caller's reads are of one whole frame.
        self._parts.append(data)
        self.buffered += len(data)
        if self.buffered < self.wanted:
            return []
        data, frames, at, self.wanted = b"".join(self._parts), [], 0, HEAD.size
        while len(data) - at >= HEAD.size:
            kind, size = HEAD.unpack_from(data, at)
            if kind > END or size > MAX_MESSAGE_BYTES:
                problem = f"a frame has kind {kind} and {size:,} bytes"
                raise InvalidArgument(
                    "BAD_FRAME", f"{problem}; use 0 or 1, and at most {MAX_MESSAGE_BYTES:,}"
                )
            if (end := at + HEAD.size + size) > len(data):
                self.wanted += size
                break
            frames.append((kind, data[at + HEAD.size : end]))
            at = end
        self.buffered = len(data) - at
        self._parts = [data[at:]] if self.buffered else []
        return frames
