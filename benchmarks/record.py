"""Figures, and the files that keep them, one to a line."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

#: It has a `name`, a `value` in some `unit`, a `goal` or None, and whether "higher" or "lower" is `better`.
#: A section may add keys for its table.
Figure = dict[str, Any]
#: A name to filter by, and the measurement, which can be repeated.
Trial = tuple[str, Callable[[], list[Figure]]]

ROOT = Path(__file__).parent.parent
RECORDED = ROOT / "benchmarks" / "recorded.jsonl"
LAST_RUN = ROOT / "build" / "bench.jsonl"
TOLERANCE = 1.3  # Runs on shared cores differ by up to this factor.


def figure(
    name: str, value: float, unit: str, goal: float | None, better: str = "higher", **more: Any
) -> Figure:
    return {"name": name, "value": value, "unit": unit, "goal": goal, "better": better, **more}


def advantage(one: Figure, other: float) -> float:
    """How many times better the figure is than the value `other`."""
    above, below = (one["value"], other) if one["better"] == "higher" else (other, one["value"])
    return above / below if below else float("inf")


def meets_goal(one: Figure) -> bool:
    return one["goal"] is None or advantage(one, one["goal"]) >= 1


class Record:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.sections: dict[str, dict[str, Figure]] = {}
        for line in path.read_text().splitlines() if path.exists() else ():
            one = json.loads(line)
            self.add(one.pop("section"), [one])

    def add(self, section: str, figures: Iterable[Figure]) -> None:
        self.sections.setdefault(section, {}).update((one["name"], one) for one in figures)

    def find(self, section: str, name: str) -> Figure | None:
        return self.sections.get(section, {}).get(name)

    def has_regressed(self, section: str, one: Figure) -> bool:
        old = self.find(section, one["name"])
        return old is not None and advantage(one, old["value"]) * TOLERANCE < 1

    def save(self) -> None:
        lines = [
            json.dumps({"section": section, **{key: _rounded(value) for key, value in one.items()}}) + "\n"
            for section, figures in sorted(self.sections.items())
            for one in figures.values()
        ]
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_text("".join(lines))


def _rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value
