"""A minimal HTTP/2 client. Unlike gRPC's, it can stop inside a message or leave a reply unread."""

import select
import socket
import struct

DATA, HEADERS, RESET, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM = ACK = 1
END_HEADERS = INITIAL_WINDOW = 4
DEFAULT_WINDOW, FRAME_BYTES = 65535, 16384
SERVICE = "/tensorsift.v1.TensorService/"


def framed(message):
    return struct.pack(">BI", 0, len(message)) + message


class Connection:
    """A connection that never widens its flow-control windows, so the server can send it only 64 KiB."""

    def __init__(self, address):
        host, port = address.split(":")
        self._socket = socket.create_connection((host, int(port)))
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._frame(SETTINGS, 0, 0)
        self._incoming, self._initial, self._next = b"", DEFAULT_WINDOW, 1
        self._credit, self._unsent = {0: 0}, {}
        #: The streams that the server has finished or reset.
        self.ended = set()

    def call(self, path, data, end=False):
        """Start a call, and return its stream. `pump` sends the data."""
        stream, self._next = self._next, self._next + 2
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        block = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields.items())
        self._frame(HEADERS, END_HEADERS, stream, block.encode())
        self._credit[stream], self._unsent[stream] = 0, (memoryview(data), end)
        return stream

    def pump(self, quiet=0.2):
        """Send all that flow control allows, until the server has been quiet for this many seconds."""
        while True:
            for stream in list(self._unsent):
                self._send(stream)
            if not select.select([self._socket], [], [], quiet)[0]:
                return
            received = self._socket.recv(1 << 20)
            assert received, "the server closed the connection"
            self._incoming += received
            while len(self._incoming) >= (size := 9 + int.from_bytes(self._incoming[:3])):
                self._handle_frame(*struct.unpack(">BBI", self._incoming[3:9]), self._incoming[9:size])
                self._incoming = self._incoming[size:]

    def close(self):
        self._socket.close()

    def _send(self, stream):
        data, end = self._unsent.pop(stream)
        while data and stream not in self.ended:
            allowed = min(DEFAULT_WINDOW + self._credit[0], self._initial + self._credit[stream], FRAME_BYTES)
            if allowed <= 0:
                self._unsent[stream] = data, end
                return
            part, data = data[:allowed], data[allowed:]
            self._frame(DATA, END_STREAM * (end and not data), stream, part)
            self._credit[0] -= len(part)
            self._credit[stream] -= len(part)

    def _handle_frame(self, kind, flags, stream, payload):
        if kind == WINDOW_UPDATE:
            self._credit[stream] += int.from_bytes(payload)
        elif kind == RESET or (kind == HEADERS and flags & END_STREAM):
            self.ended.add(stream)
        elif kind == SETTINGS and not flags:
            self._initial = dict(struct.iter_unpack(">HI", payload)).get(INITIAL_WINDOW, self._initial)
            self._frame(SETTINGS, ACK, 0)
        elif kind == PING and not flags:
            self._frame(PING, ACK, 0, payload)

    def _frame(self, kind, flags, stream, payload=b""):
        self._socket.sendall(len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload)
