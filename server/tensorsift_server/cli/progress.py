"""Progress bars, sizes, aligned rows and JSON. A bar shows after a delay, if standard error is a terminal."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, NoReturn

import click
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


def print_table(cells: Iterable[list[str]]) -> None:
    rows = list(cells)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, allow_nan=False))
