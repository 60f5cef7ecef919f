"""A TCP proxy and a DNS server on loopback, which simulate a slow, distant or broken network."""

import contextlib
import queue
import socket
import struct
import threading
import time


def _in_background(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


class Proxy:
    """A TCP proxy. In each direction, connections share `rate` bytes a second and add `delay` seconds."""

    def __init__(self, target, rate=None, delay=0.0):
        self._target = "127.0.0.1", int(target.rpartition(":")[2])
        self._rate, self._delay, self._busy_until, self._lock = rate, delay, [0.0, 0.0], threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._frozen = [], set()
        self.connections = self.bytes_up = 0
        #: While false, new connections are closed at once.
        self.is_up = True
        #: While true, what the server sends is dropped.
        self.drops_replies = False
        _in_background(self._accept)

    def freeze(self):
        """Drop all further data on the current connections, but keep them open."""
        self._frozen.update(self._sockets)

    def cut(self):
        """Close the current connections."""
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                if not self.is_up:
                    client.close()
                    continue
                server = socket.create_connection(self._target)
                self._sockets += client, server
                self.connections += 1
                for source, sink in (client, server), (server, client):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _in_background(self._read, source, sink, source is client)

    def _read(self, source, sink, is_up):
        in_transit = queue.SimpleQueue()
        _in_background(self._write, in_transit, sink)
        with contextlib.suppress(OSError):
            while data := source.recv(8192 if self._rate else 1 << 20):
                self.bytes_up += is_up * len(data)
                if self._rate:
                    with self._lock:
                        due = max(self._busy_until[is_up], time.monotonic() - 0.005) + len(data) / self._rate
                        self._busy_until[is_up] = due
                    time.sleep(max(0, due - time.monotonic()))
                if source not in self._frozen and (is_up or not self.drops_replies):
                    in_transit.put((time.monotonic() + self._delay, data))
        in_transit.put(None)

    def _write(self, in_transit, sink):
        with contextlib.suppress(OSError):
            for due, data in iter(in_transit.get, None):
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


class NameServer:
    """A DNS server that resolves every name to `hosts`, or answers NXDOMAIN while that list is empty."""

    def __init__(self):
        self.hosts = []
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        _in_background(self._serve)

    def target(self, port):
        """A gRPC address whose name is resolved by this server."""
        return f"dns://127.0.0.1:{self._socket.getsockname()[1]}/tensors.test.:{port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                query, sender = self._socket.recvfrom(512)
                question, hosts = query[12 : query.index(0, 12) + 5], self.hosts
                answers = [
                    struct.pack(">HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(host)
                    for host in hosts
                    if question[-4:-2] == b"\0\1"  # The query is for A records.
                ]
                head = struct.pack(">5H", 0x8180 if hosts else 0x8183, 1, len(answers), 0, 0)
                self._socket.sendto(query[:2] + head + question + b"".join(answers), sender)
