"""Helpers for errors: quoting a caller's text, saying where one arose, and freeing what it holds."""

import traceback
from typing import NamedTuple

from tensorsift import Error

_QUOTED_CHARACTERS = 100


class ErrorSite(NamedTuple):
    """The program node at which an error arose."""

    position: int
    #: The error's message, without the node's label.
    detail: str


def quoted(text: str) -> str:
    """A caller's text, shortened and escaped for a message or a log."""
    return repr(text[:_QUOTED_CHARACTERS]) + ("..." if len(text) > _QUOTED_CHARACTERS else "")


def prefixed(error: Error, prefix: object) -> Error:
    """A copy of `error` whose message starts with `prefix`, such as the name of a field."""
    return type(error)(error.reason, f"{prefix}: {error.message}", error.retry_after)


def at_node(error: Error, position: int, label: object) -> Error:
    """A copy of `error` that carries this node, in place of any other, and names it by `label`."""
    detail = site.detail if (site := site_of(error)) else error.message
    located = type(error)(error.reason, f"{label}: {detail}", error.retry_after)
    vars(located)["_site"] = ErrorSite(position, detail)  # Copying and pickling keep it.
    return located


def site_of(error: Error) -> ErrorSite | None:
    """The node that `at_node` attached, if any."""
    return vars(error).get("_site")


def clear_frames(failure: BaseException | None) -> None:
    """Free the tensors of failed work now. A traceback's frames hold them, in cycles that are collected late.

    Call it where an error from a task or a device ends.
    """
    while failure is not None:
        traceback.clear_frames(failure.__traceback__)
        failure.__traceback__, failure = None, failure.__context__
