"""The local socket. Each connection carries one call of one method, with the messages that gRPC would."""
