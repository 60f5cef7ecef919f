"""Helpers for error messages."""

from tensorsift import Error

_QUOTED_CHARACTERS = 100


def quoted(text: str) -> str:
    """A caller's text, short and escaped, for a message or a log."""
    return repr(text[:_QUOTED_CHARACTERS]) + ("..." if len(text) > _QUOTED_CHARACTERS else "")


def located(error: Error, place: object) -> Error:
    """`error`, with its message saying where it arose."""
    return type(error)(error.reason, f"{place}: {error.message}", error.retry_after)
