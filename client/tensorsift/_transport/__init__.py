"""Connections to a server: over gRPC or the local socket, each blocking or for asyncio."""
