"""The pages of `ListTensors` and `ListTables`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tensorsift import InvalidArgument

MAX_PAGE_SIZE = 1000
MAX_SCANNED = 4096  # For one page, so that a search of many names does not hold up the event loop.
_BEYOND_ANY_NAME = 4096  # In characters, even once folding its case has made a name three times as long.
_Item = TypeVar("_Item")


def take_page(items: Iterator[_Item], query: Any, name_of: Callable[[_Item], str]) -> tuple[list[_Item], str]:
    """The first items that the query's `contains` and `page_size` allow, and the next page's token."""
    if (size := query.page_size) < 0:
        raise InvalidArgument("BAD_PAGE_SIZE", f"page_size is {size}; use 0 to {MAX_PAGE_SIZE}")
    size, wanted = min(size or MAX_PAGE_SIZE, MAX_PAGE_SIZE), query.contains[:_BEYOND_ANY_NAME].casefold()
    page, last = list[_Item](), ""
    for item in itertools.islice(items, MAX_SCANNED):
        if wanted in (name := name_of(item)).casefold():
            if len(page) == size:
                return page, last
            page.append(item)
        last = name
    return page, last if next(items, None) else ""
