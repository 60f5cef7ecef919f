"""Progress bars and readable sizes. A bar shows on standard error, if that is a terminal, after a delay."""

from __future__ import annotations

from typing import Any, NoReturn

from tqdm import tqdm

DELAY_SECONDS = 0.5


def bar(description: str, **settings: Any) -> tqdm[NoReturn]:
    return tqdm(desc=description, disable=None, delay=DELAY_SECONDS, leave=False, **settings)


def byte_bar(description: str) -> tqdm[NoReturn]:
    return bar(description, unit="B", unit_scale=True, unit_divisor=1024)


def readable_size(nbytes: int) -> str:
    if nbytes < 1024:
        return f"{nbytes} B"
    power = min((nbytes.bit_length() - 1) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB"
