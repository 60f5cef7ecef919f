"""The `Pipeline` method: many calls on one stream, over gRPC or the local socket."""
