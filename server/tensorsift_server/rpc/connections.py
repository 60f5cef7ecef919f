"""Measures and throttles the TCP connections beneath gRPC. It works on Linux, and does nothing elsewhere.

gRPC reports only whole messages, and on a slow network one takes longer than a stalled transfer may be
allowed. It also reads whatever its windows permit, and Python cannot give it a memory quota.
"""

import contextlib
import ipaddress
import os
import socket
import struct
import urllib.parse
from collections.abc import Iterator, Set
from dataclasses import dataclass

#: Where Linux's `struct tcp_info` has `tcpi_bytes_acked` and `tcpi_bytes_received`.
_COUNTERS = struct.Struct("120xQQ")
_NARROW_WINDOW, _WIDEST_WINDOW = 4 << 10, 1 << 30
_Address = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


@dataclass(slots=True)
class _Connection:
    address: _Address | None
    descriptor: int | None = None
    #: Bytes in both directions that have been reported by `measure`, or discounted.
    counted: int = 0


class Meter:
    """Counts bytes on the connections of slow transfers, by gRPC's name for the peer. Not thread-safe."""

    def __init__(self) -> None:
        self.watched: dict[str, _Connection] = {}

    def discount(self, peer: str, nbytes: int) -> None:
        """Leave out a small message's bytes, which are no progress for a transfer on its connection."""
        if connection := self.watched.get(peer):
            connection.counted += nbytes

    def measure(self, peers: Set[str]) -> dict[str, int]:
        """Each peer's bytes since the last call. New peers are watched from now, and absent ones dropped."""
        moved = {}
        self.watched = {peer: connection for peer, connection in self.watched.items() if peer in peers}
        for peer, connection in self.watched.items():
            if (total := _total(connection)) is not None:
                moved[peer], connection.counted = max(0, total - connection.counted), total
        if new := peers - self.watched.keys():
            descriptors = dict(_sockets())
            for peer in new:
                address = _peer_address(peer)
                connection = self.watched[peer] = _Connection(address, address and descriptors.get(address))
                connection.counted = _total(connection) or 0
        return moved


def throttle(is_on: bool) -> None:
    """Narrow every connection's TCP receive window, or lift the limit. Any thread may call this."""
    window = _NARROW_WINDOW if is_on else _WIDEST_WINDOW
    for _, descriptor in _sockets():
        with contextlib.suppress(OSError), _borrowed(descriptor) as sock:
            sock.setsockopt(socket.SOL_TCP, socket.TCP_WINDOW_CLAMP, window)


def _total(connection: _Connection) -> int | None:
    """The bytes that TCP has moved in both directions, or None if the connection has gone."""
    if connection.descriptor is not None:
        with contextlib.suppress(OSError, ValueError, struct.error), _borrowed(connection.descriptor) as sock:
            if _address(*sock.getpeername()[:2]) == connection.address:  # Descriptors are reused.
                return sum(_COUNTERS.unpack(sock.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _COUNTERS.size)))
    return None


def _sockets() -> Iterator[tuple[_Address, int]]:
    """The peer and the descriptor of each of this process's connections."""
    for descriptor in map(int, os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ()):
        with contextlib.suppress(OSError, ValueError), _borrowed(descriptor) as sock:
            if sock.family in (socket.AF_INET, socket.AF_INET6):
                yield _address(*sock.getpeername()[:2]), descriptor


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    sock = socket.socket(fileno=descriptor)
    try:
        yield sock
    finally:
        sock.detach()


def _peer_address(peer: str) -> _Address | None:
    """Parse `ipv4:127.0.0.1:80` or `ipv6:%5B::1%5D:80`."""
    host, _, port = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")
    try:
        return _address(host.strip("[]"), int(port))
    except ValueError:
        return None


def _address(host: str, port: int) -> _Address:
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address, port
