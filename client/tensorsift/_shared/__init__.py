"""Internal code that both the SDK and the server use. It is no part of the SDK's public surface."""
