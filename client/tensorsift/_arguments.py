"""Validation of the arguments that are not tensors.

Each check returns the value to use, or raises an error that says what arrived and what would be accepted.
"""

import datetime
import math
import numbers
import operator
import reprlib
from typing import Any, TypeAlias

from tensorsift._errors import InvalidArgument

#: A stored tensor's time to live, in seconds or as a timedelta.
Ttl: TypeAlias = float | datetime.timedelta | None

#: Three years. A longer timeout counts as infinite, since gRPC's deadlines overflow not far beyond.
_MAX_TIMEOUT_SECONDS = 1e8


def bad_argument(label: str, argument: Any, accepted: str, reason: str = "BAD_ARGUMENT") -> InvalidArgument:
    return InvalidArgument(reason, f"{label} is {reprlib.repr(argument)}; use {accepted}")


def check_integer(label: str, number: Any, bits: int = 64) -> int:
    try:
        whole = operator.index(number)
    except TypeError:
        raise bad_argument(label, number, "an integer") from None
    if not -(1 << bits - 1) <= whole < 1 << bits - 1:
        raise bad_argument(label, whole, f"an integer that fits {bits} bits")
    return whole


def check_real(label: str, number: Any) -> float:
    try:
        return float(number)
    except (TypeError, ValueError, OverflowError):
        raise bad_argument(label, number, "a number") from None


def check_text(label: str, argument: Any, reason: str = "BAD_ARGUMENT") -> str:
    if not isinstance(argument, str) or argument.encode(errors="replace").decode() != argument:
        raise bad_argument(label, argument, "a string of Unicode", reason)
    return argument


def check_name(name: Any) -> str:
    """Refuse a tensor name that cannot be encoded. The server checks the other rules for names."""
    return check_text("the name", name, "BAD_NAME")


def check_timeout(timeout: Any) -> float | None:
    """The timeout in seconds, which may be infinite, or None if there is none."""
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real) or math.isnan(timeout):
        raise bad_argument("timeout", timeout, "a number of seconds")
    return math.inf if float(timeout) > _MAX_TIMEOUT_SECONDS else float(timeout)


def ttl_seconds(ttl: Any) -> float:
    seconds = ttl.total_seconds() if isinstance(ttl, datetime.timedelta) else ttl
    if not isinstance(seconds, numbers.Real) or not 0 <= float(seconds) < 2**63:
        raise bad_argument("ttl", ttl, "a number of seconds or a timedelta, or 0 for no expiry", "BAD_TTL")
    return float(seconds)
