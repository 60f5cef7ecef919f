"""Disk failures, and the errors that report them to callers and operators."""

import errno
import sqlite3
from pathlib import Path

from tensorsift import DataLoss, Error, ResourceExhausted, Unavailable

#: The exceptions of file I/O and of SQLite.
FAILURES = (OSError, sqlite3.Error)


class Corruption(Exception):
    """Stored data is missing, or differs from what was written."""


def is_full(failure: BaseException) -> bool:
    if isinstance(failure, OSError):
        return failure.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return getattr(failure, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL


def cause(failure: BaseException) -> str:
    """The failure's text without its path, which callers should not see."""
    return getattr(failure, "strerror", None) or str(failure)


def refused(failure: BaseException) -> Error:
    """The error for a write that certainly was not recorded."""
    if is_full(failure):
        message = "the server's disk is full, and nothing was written; delete tensors, or make room on it"
        return ResourceExhausted("DISK_FULL", message)
    return Unavailable("DISK_FAILED", f"the server's disk failed ({cause(failure)}), and nothing was written")


def closed() -> Error:
    return Unavailable("DISK_FAILED", "the server has closed its data folder, and nothing was written")


def in_doubt(failure: BaseException) -> Error:
    """The error for a write that is not applied, but that a restart may find recorded."""
    return Unavailable(
        "WRITE_IN_DOUBT",
        f"the server's disk failed ({cause(failure)}), and this write may appear when the server restarts; "
        "repeat it with the same request id",
    )


def folder_damaged(path: Path, what: object) -> DataLoss:
    return DataLoss("FOLDER_DAMAGED", f"{path} is damaged, and was left as it is: {what}")
