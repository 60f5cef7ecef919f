"""Writes the recorded figures into docs/performance.md, between `<!-- name -->` and `<!-- end -->`."""

import re
import statistics
from collections.abc import Iterable, Sequence

from benchmarks import chart
from benchmarks.record import ROOT, Figure, Record, figure, meets_goal

PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
KERNEL_GOAL, CALL_GOAL = 5, 3  # For the geometric means of the headline workloads.
WORST_SHOWN = 8
_BLOCK = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.3g}" if value >= 0.995 else f"{value:#.2g}"


def summaries(record: Record) -> list[str]:
    means = _means(_figures(record, "workloads", "headline"))
    lines = [f"{one['name']}: {number(one['value'])} {one['unit']}" for one in means]
    return lines + ([_sweep_summary(cases)] if (cases := _figures(record, "sweep")) else [])


def publish(record: Record) -> None:
    headline, searches, cases = (
        _figures(record, "workloads", "headline"),
        _figures(record, "search"),
        _figures(record, "sweep"),
    )
    blocks = {
        "means": (_measures, _means(headline)),
        "headline": (_workloads, headline),
        "others": (_workloads, _figures(record, "workloads", "others")),
        "small": (_small, _figures(record, "workloads", "small")),
        "search": (_searches, [one for one in searches if "peer" in one]),
        "throughput": (_measures, [one for one in searches if "peer" not in one]),
        "updates": (_updates, _figures(record, "updates")),
        "sweep": (_sweep, cases),
        "worst": (_worst, cases),
        "scaling": (_scaling, _figures(record, "scaling")),
    }

    def block(found: re.Match[str]) -> str:
        render, figures = blocks.get(found[2]) or (_measures, _figures(record, found[2]))
        return f"{found[1]}{render(figures) if figures else 'Nothing is recorded.'}\n{found[3]}"

    PAGE.write_text(_BLOCK.sub(block, PAGE.read_text()))
    if headline:
        chart.draw(headline, CHART)


def _figures(record: Record, section: str, group: str | None = None) -> list[Figure]:
    return [one for one in record.sections.get(section, {}).values() if one.get("group") == group]


def _means(workloads: list[Figure]) -> list[Figure]:
    ways = (
        ("Kernel in process", "kernel_ms", KERNEL_GOAL),
        ("Whole call, results left on the server", "call_ms", CALL_GOAL),
        ("Whole call, results fetched", "fetched_ms", None),
    )
    return [
        figure(
            name,
            statistics.geometric_mean(one["peer_ms"] / one[key] for one in workloads),
            "times the peer",
            goal,
        )
        for name, key, goal in (ways if workloads else ())
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    lines = [headings, ["---"] + ["---:"] * (len(headings) - 1), *rows]
    cells = (
        [cell.replace("|", "\\|") if isinstance(cell, str) else number(cell) for cell in line]
        for line in lines
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _goal(one: Figure) -> str:
    if one["goal"] is None:
        return ""
    bound = f"{'≥' if one['better'] == 'higher' else '≤'} {one['goal']:.3g}"
    return bound if meets_goal(one) else f"{bound} **missed**"


def _targets(one: Figure) -> list[str]:
    return [_goal({**one, "goal": one["floor"]}), _goal(one)]


def _measures(figures: list[Figure]) -> str:
    rows = ([one["name"], f"{number(one['value'])} {one['unit']}", _goal(one)] for one in figures)
    return _table(["Measure", "Result", "Goal"], rows)


def _workloads(figures: list[Figure]) -> str:
    headings = (
        "Workload",
        "Peer",
        "Peer ms",
        "Kernel ms",
        "Of copy limit",
        "Kernel ×",
        "Floor",
        "Goal",
        "Call ×",
        "Fetched ×",
    )
    rows = (
        [
            *(one[key] for key in ("name", "peer", "peer_ms", "kernel_ms")),
            f"{one['copy_ms'] / one['kernel_ms']:.0%}",
            one["value"],
            *_targets(one),
            *(one["peer_ms"] / one[key] for key in ("call_ms", "fetched_ms")),
        ]
        for one in figures
    )
    return _table(headings, rows)


def _small(figures: list[Figure]) -> str:
    rows = ([one[key] for key in ("name", "peer", "peer_ms", "kernel_ms", "fetched_ms")] for one in figures)
    return _table(["Workload", "Peer", "Peer ms", "Kernel ms", "Call ms, fetched"], rows)


def _searches(figures: list[Figure]) -> str:
    rows = (
        [
            *(one[key] for key in ("name", "peer", "peer_ms", "kernel_ms", "value")),
            *_targets(one),
            one["peer_ms"] / one["fetched_ms"],
        ]
        for one in figures
    )
    return _table(["Search", "Peer", "Peer ms", "Kernel ms", "Kernel ×", "Floor", "Goal", "Fetched ×"], rows)


def _updates(figures: list[Figure]) -> str:
    rows = ([one["name"], one["large_ms"], one["small_ms"], one["value"], _goal(one)] for one in figures)
    return _table(["Write", "1 GiB, ms", "10 MiB, ms", "Ratio", "Goal"], rows)


def _scaling(figures: list[Figure]) -> str:
    rows = (
        [
            time["trial"],
            time["small_ms"],
            time["large_ms"],
            time["value"],
            _goal(time),
            memory["value"],
            _goal(memory),
        ]
        for time, memory in zip(figures[::2], figures[1::2], strict=True)
    )
    return _table(["Workload", "ms", "ms at 10×", "Time ×", "Goal", "Memory ×", "Goal"], rows)


def _sweep_summary(cases: list[Figure]) -> str:
    mean, large = (
        statistics.geometric_mean(one["value"] for one in cases),
        [one for one in cases if one["goal"]],
    )
    return (
        f"Over {len(cases)} cases, the geometric mean is {number(mean)} times the peer. The peer takes "
        f"10 ms or more in {len(large)}, and {sum(not meets_goal(one) for one in large)} of those are "
        "under 0.9."
    )


def _sweep(cases: list[Figure]) -> str:
    by_op: dict[str, list[Figure]] = {}
    for one in cases:
        by_op.setdefault(one["name"].split()[0], []).append(one)
    rows = []
    for op, figures in by_op.items():
        ratios, large = [one["value"] for one in figures], [one["value"] for one in figures if one["goal"]]
        rows.append(
            [op, str(len(ratios)), statistics.geometric_mean(ratios), min(ratios), min(large, default="")]
        )
    headings = "Family", "Cases", "Geometric mean ×", "Lowest ×", "Lowest × with a peer of 10 ms"
    return f"{_sweep_summary(cases)}\n\n{_table(headings, rows)}"


def _worst(cases: list[Figure]) -> str:
    worst = sorted(cases, key=lambda one: one["value"])[:WORST_SHOWN]
    rows = (
        [f"`{one['name']}`", *(one[key] for key in ("peer", "peer_ms", "kernel_ms", "value"))]
        for one in worst
    )
    return _table(["Case", "Peer", "Peer ms", "Kernel ms", "Kernel ×"], rows)
