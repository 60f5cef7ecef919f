"""Keeps out the pages of other sites, which a browser would otherwise let call a server on loopback.

Such a page cannot send JSON or protobuf without a preflight request, which is never granted, and its requests
name its `Origin`. It can still make its own name resolve to this server, and then only `Host` gives it away.
"""

import fnmatch
import ipaddress
import re
from collections.abc import Iterable

from tensorsift import PermissionDenied
from tensorsift_server.errors import quoted

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]+)?")


def check_host(authority: str, names: Iterable[str]) -> None:
    """Refuse a `Host` header that is not localhost, an IP address, or a match of one of these patterns."""
    match = _AUTHORITY.fullmatch(authority.lower())
    host = (match[1] or match[2]).removesuffix(".") if match else ""
    if not (
        host
        and (
            host == "localhost" or _is_address(host) or any(fnmatch.fnmatchcase(host, name) for name in names)
        )
    ):
        problem = f"this server does not answer to the host {quoted(authority)}"
        raise PermissionDenied(
            "UNEXPECTED_HOST",
            f"{problem}; use localhost or its IP address, or start it with --http-host NAME",
        )


def check_origin(origin: str, authority: str, is_secure: bool) -> None:
    """Refuse an `Origin` header that is not the server's own. A proxy in front may have added TLS."""
    schemes = ("https",) if is_secure else ("http", "https")
    if origin.lower() not in (f"{scheme}://{authority.lower()}" for scheme in schemes):
        problem = f"a page at {quoted(origin)} may not call this server, which is at {quoted(authority)}"
        raise PermissionDenied("FOREIGN_ORIGIN", f"{problem}; a proxy must pass on the Host header")


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
