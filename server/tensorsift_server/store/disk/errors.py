"""What goes wrong with a disk, in the words that callers and operators get."""

import errno
import sqlite3
from pathlib import Path

from tensorsift import DataLoss, Error, ResourceExhausted, Unavailable

#: What the system and SQLite raise.
FAILURES = (OSError, sqlite3.Error)


class Corruption(Exception):
    """What was read is not what was written."""


def is_full(failure: BaseException) -> bool:
    if isinstance(failure, OSError):
        return failure.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return getattr(failure, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL


def cause(failure: BaseException) -> str:
    """Without the path, which is no business of a caller's."""
    return getattr(failure, "strerror", None) or str(failure)


def refused(failure: BaseException) -> Error:
    """For a write that certainly was not recorded."""
    if is_full(failure):
        message = "the server's disk is full, and nothing was written; delete tensors, or make room on it"
        return ResourceExhausted("DISK_FULL", message)
    return Unavailable("DISK_FAILED", f"the server's disk failed ({cause(failure)}), and nothing was written")


def in_doubt(failure: BaseException) -> Error:
    """For a write that is not applied, but that a restart may find recorded."""
    return Unavailable(
        "WRITE_IN_DOUBT",
        f"the server's disk failed ({cause(failure)}), and this write may appear when the server restarts; "
        "repeat it with the same request id",
    )


def folder_damaged(path: Path, what: object) -> DataLoss:
    return DataLoss("FOLDER_DAMAGED", f"{path} is damaged, and was left as it is: {what}")
