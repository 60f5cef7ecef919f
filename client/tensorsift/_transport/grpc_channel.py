"""What the blocking and asyncio gRPC connections share: a channel, its options and its methods.

gRPC drops a connection whose ping goes unanswered, and a ping waits behind the data that was sent before it.
So each server gets two connections. The one for small calls is dropped within seconds of going silent. The
one for bulk transfers has a ping timeout that allows for a slow network, and is instead closed when it is
idle or a call on it times out.
"""

import json
from typing import Any

import grpc

from tensorsift._errors import NotPipelined
from tensorsift._forks import FORK_GUARD
from tensorsift._shared import wire
from tensorsift._transport.pool import Connection
from tensorsift.v1 import service_pb2, table_pb2

PIPELINE = f"/{wire.SERVICE}/Pipeline"
_METHODS = [
    (method.name, f"/{service.full_name}/{method.name}", method.name.endswith("Stream"))
    for schema in (service_pb2, table_pb2)
    for service in schema.DESCRIPTOR.services_by_name.values()
    for method in service.methods
] + [("Check", "/grpc.health.v1.Health/Check", False)]
_OPTIONS = {
    "grpc.max_receive_message_length": wire.MAX_MESSAGE_BYTES,
    "grpc.use_local_subchannel_pool": 1,  # A forked child must not share its parent's connection.
    "grpc.enable_channelz": 0,  # Its counters would slow every call.
    "grpc.enable_retries": 0,  # The SDK retries, and gRPC's own retries would buffer a stream's messages.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 5000,  # Despite its name, how long one attempt to connect may take.
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # Clients of a name with several addresses would otherwise all pick its first.
    "grpc.service_config": json.dumps(
        {"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}
    ),
    "grpc.keepalive_time_ms": 10_000,  # With no deadline, only pings notice a host that has vanished.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
}
_SMALL_OPTIONS = {
    "grpc.http2.ping_timeout_ms": 15_000,
    # A fixed window needs no pings to measure it, which a large reply on a slow network would delay.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": wire.MAX_MESSAGE_BYTES,
}
_BULK_OPTIONS = {
    "grpc.http2.ping_timeout_ms": wire.SLOW_PING_MILLISECONDS,
    "grpc.http2.settings_timeout": wire.SLOW_PING_MILLISECONDS,
    "grpc.client_idle_timeout_ms": 10_000,
}


class GrpcConnection(Connection):
    """A channel, and its RPC methods, which take and return serialised messages."""

    #: The module that makes channels: `grpc` or `grpc.aio`.
    _api: Any

    def __init__(
        self, address: str, is_bulk: bool, authorization: str, credentials: grpc.ChannelCredentials | None
    ) -> None:
        super().__init__(address, is_bulk)
        is_loopback = address.startswith(("127.", "localhost:", "[::1]:"))
        options = _OPTIONS | (_BULK_OPTIONS if is_bulk else _SMALL_OPTIONS)
        channel_options = [*options.items(), ("grpc.enable_http_proxy", int(not is_loopback))]
        if credentials is None:
            self.channel = self._api.insecure_channel(address, channel_options)
        else:
            self.channel = self._api.secure_channel(address, credentials, channel_options)
        self.metadata = (("authorization", authorization),) if authorization else None
        self._methods = {
            name: (self.channel.stream_stream if streams else self.channel.unary_unary)(path)
            for name, path, streams in _METHODS
        }

    def pipeline(self) -> Any:
        if FORK_GUARD.is_forking:
            raise NotPipelined("NOT_PIPELINED", "this process is about to fork")
        return super().pipeline()
