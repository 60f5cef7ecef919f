"""The HTTP port: unary methods by the Connect protocol, the health check, and the console's files."""
