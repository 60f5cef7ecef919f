"""Measured figures, and the JSON Lines files that store them."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

#: One measurement: a `name`, a `value` in some `unit`, a `goal` or None, and whether "higher" or "lower" is
#: `better`. A section may add keys for its table.
Figure = dict[str, Any]
#: A name that `--only` matches, and a function that takes the measurement and may be called again.
Trial = tuple[str, Callable[[], list[Figure]]]

ROOT = Path(__file__).parent.parent
RECORDED = ROOT / "benchmarks" / "recorded.jsonl"
LAST_RUN = ROOT / "build" / "bench.jsonl"
TOLERANCE = 1.3  # Runs on shared cores differ by up to this factor.


def figure(
    name: str, value: float, unit: str, goal: float | None, better: str = "higher", **more: Any
) -> Figure:
    return {"name": name, "value": value, "unit": unit, "goal": goal, "better": better, **more}


def advantage(result: Figure, other: float) -> float:
    """How many times better the figure is than the value `other`."""
    above, below = (result["value"], other) if result["better"] == "higher" else (other, result["value"])
    return above / below if below else float("inf")


def meets_goal(result: Figure) -> bool:
    return result["goal"] is None or advantage(result, result["goal"]) >= 1


class Record:
    """The figures of one results file, by section and name. A missing file gives an empty record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sections: dict[str, dict[str, Figure]] = {}
        for line in path.read_text().splitlines() if path.exists() else ():
            fields = json.loads(line)
            self.add(fields.pop("section"), [fields])

    def add(self, section: str, figures: Iterable[Figure]) -> None:
        self.sections.setdefault(section, {}).update((result["name"], result) for result in figures)

    def find(self, section: str, name: str) -> Figure | None:
        return self.sections.get(section, {}).get(name)

    def has_regressed(self, section: str, result: Figure) -> bool:
        """Whether `result` is worse than the stored figure of its name by more than `TOLERANCE`."""
        old = self.find(section, result["name"])
        return old is not None and advantage(result, old["value"]) * TOLERANCE < 1

    def save(self) -> None:
        lines = [
            json.dumps({"section": section, **_rounded(result)}) + "\n"
            for section, figures in sorted(self.sections.items())
            for result in figures.values()
        ]
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_text("".join(lines))


def _rounded(result: Figure) -> Figure:
    """A copy with each float at four significant digits."""
    return {
        key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in result.items()
    }
