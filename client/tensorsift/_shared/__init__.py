"""Internal code that both the SDK and the server use. Not part of the SDK's public API."""
