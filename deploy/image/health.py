"""The image's health check: succeeds if the gRPC health service of the container's server says SERVING."""

import os
import sys
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

TIMEOUT_SECONDS = 5


def main() -> None:
    address = "localhost:" + os.environ["TENSORSIFT_LISTEN"].rpartition(":")[2]
    options = [("grpc.enable_http_proxy", 0)]
    if authority := os.environ.get("TENSORSIFT_TLS_CA"):
        credentials = grpc.ssl_channel_credentials(Path(authority).read_bytes())
        channel = grpc.secure_channel(address, credentials, options)
    else:
        channel = grpc.insecure_channel(address, options)
    try:
        health = health_pb2_grpc.HealthStub(channel)
        reply = health.Check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_SECONDS)
    except grpc.RpcError as failure:
        sys.exit(failure.details())
    if reply.status != reply.SERVING:
        sys.exit("the server is compiling kernels, is stopping, or has a device that failed")


if __name__ == "__main__":
    main()
