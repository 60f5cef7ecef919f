"""The gRPC service, with its authentication, admission control and metrics."""
