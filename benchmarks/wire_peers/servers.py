"""Peers of the wire benchmark. `servers.py echo|socket|flight` listens on loopback and prints its port."""

import functools
import socket
import sys

import grpc
import uvloop

BULK_BYTES = 64_000_000


def echo() -> None:
    """A minimal grpc.aio server, which parses nothing.

    `Echo` returns a request's bytes, and `Rows` answers each message of a stream with 512 bytes for every 8.
    """

    async def answer(request: bytes, _: object) -> bytes:
        return request

    async def rows(_: object, context: grpc.aio.ServicerContext) -> None:
        while (ids := await context.read()) is not grpc.aio.EOF:
            await context.write(zeros(64 * len(ids)))

    zeros = functools.cache(bytes)

    async def serve() -> None:
        server = grpc.aio.server(options=[("grpc.enable_channelz", 0)])
        methods = {
            "Echo": grpc.unary_unary_rpc_method_handler(answer),
            "Rows": grpc.stream_stream_rpc_method_handler(rows),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        print(port, flush=True)
        await server.wait_for_termination()

    uvloop.run(serve())


def raw_socket() -> None:
    """A TCP server that receives `BULK_BYTES`, acknowledges them, and sends them back when asked."""
    listener, buffer = socket.create_server(("127.0.0.1", 0)), bytearray(BULK_BYTES)
    print(listener.getsockname()[1], flush=True)
    peer, _ = listener.accept()
    while peer.recv_into(buffer, BULK_BYTES, socket.MSG_WAITALL):
        peer.sendall(b"k")
        peer.recv(1)
        peer.sendall(buffer)


def flight() -> None:
    """An Arrow Flight server that stores one table and returns it."""
    from pyarrow import flight

    class TableServer(flight.FlightServerBase):
        def do_put(self, context, descriptor, reader, writer):
            self.table = reader.read_all()

        def do_get(self, context, ticket):
            return flight.RecordBatchStream(self.table)

    server = TableServer("grpc://127.0.0.1:0")
    print(server.port, flush=True)
    server.serve()


if __name__ == "__main__":
    {"echo": echo, "socket": raw_socket, "flight": flight}[sys.argv[1]]()
