"""Writes the recorded figures into docs/performance.md, between `<!-- section -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable, Sequence

from benchmarks.record import ROOT, Figure, Record, meets_goal

PAGE = ROOT / "docs" / "performance.md"
_BLOCK = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def summaries(record: Record) -> list[str]:
    return []


def publish(record: Record) -> None:
    def block(found: re.Match[str]) -> str:
        figures = list(record.sections.get(found[2], {}).values())
        return found[1] + (_measures(figures) if figures else "Nothing is recorded.") + "\n" + found[3]

    PAGE.write_text(_BLOCK.sub(block, PAGE.read_text()))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    lines = [headings, ["---"] + ["---:"] * (len(headings) - 1), *rows]
    cells = ([cell if isinstance(cell, str) else number(cell) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _goal(one: Figure) -> str:
    if one["goal"] is None:
        return ""
    bound = f"{'≥' if one['better'] == 'higher' else '≤'} {number(one['goal'])}"
    return bound if meets_goal(one) else f"{bound}, **missed**"


def _measures(figures: list[Figure]) -> str:
    rows = ([one["name"], f"{number(one['value'])} {one['unit']}", _goal(one)] for one in figures)
    return _table(["Measure", "Result", "Goal"], rows)
