"""Timestamps as exact integers."""

import datetime
import re
from typing import NamedTuple

from tensorsift._shared.columns import DAYS, MICROSECONDS, NANOSECONDS
from tensorsift_server.errors import quoted

NANOSECONDS_IN = {DAYS: 86_400 * 10**9, MICROSECONDS: 1000, NANOSECONDS: 1}
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)
_BEYOND_MICROSECONDS = re.compile(r"[.,]\d{6}(\d{1,3})")


class Moment(NamedTuple):
    """A timestamp that no column's unit has been chosen for."""

    nanoseconds: int


def parse_moment(text: str) -> Moment:
    """Parse ISO 8601, in UTC unless it has an offset. It raises `ValueError`."""
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"{quoted(text)} is not a timestamp; write one as 2024-03-31 or 2024-03-31T09:30:00Z"
        ) from None
    since = moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH
    finer = _BEYOND_MICROSECONDS.search(text)  # Which datetime drops.
    return Moment(
        since // datetime.timedelta(microseconds=1) * 1000 + (int(finer[1].ljust(3, "0")) if finer else 0)
    )
