"""Reports a benchmark's figures: a summary for the terminal, and the tables of docs/performance.md.

Only the terminal compares figures with their floors and goals. The manual states what was measured.
"""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence

from benchmarks import chart
from benchmarks.record import ROOT, Figure, Record, figure, meets_goal

PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
KERNEL_GOAL, CALL_GOAL, FETCH_GOAL = 5, 3, 4  # For the geometric means of the headline workloads.
LARGE_PEER_MS = 10  # A sweep case whose peer takes this long is large enough to hide fixed costs.
WORST_SHOWN = 8
#: A generated block of the page, from `<!-- name -->` to `<!-- end -->`.
_BLOCK = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def number(value: float) -> str:
    """Format to three significant digits, or two below 1. Large values are rounded to integers."""
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.3g}" if value >= 0.995 else f"{value:#.2g}"


def summaries(record: Record) -> Iterator[str]:
    """The closing lines of a run: the means with their goals, and the figures that are under their floors."""
    for mean in _means(_figures(record, "workloads", "headline")):
        goal = f" ({'meets' if meets_goal(mean) else 'MISSES'} {mean['goal']})" if mean["goal"] else ""
        yield f"{mean['name']}: {number(mean['value'])} {mean['unit']}{goal}"
    if cases := _figures(record, "sweep"):
        missed = sum(not meets_goal(case) for case in cases)
        yield f"{_sweep_summary(cases)} Cases under the sweep's floor: {missed}."
    for section, figures in record.sections.items():
        for name, result in figures.items():
            if "floor" in result and result["value"] < result["floor"]:
                yield f"{section}: {name}: {number(result['value'])} is UNDER its floor of {result['floor']}"


def publish(record: Record) -> None:
    """Rewrite the page's generated blocks and its chart.

    A block that has no renderer of its own lists the figures of the section with its name.
    """
    headline, cases = _figures(record, "workloads", "headline"), _figures(record, "sweep")
    blocks = {
        "redis": (_lookups, _figures(record, "lookups", "redis")),
        "paths": (_paths, _figures(record, "lookups", "paths")),
        "transports": (_transports, _figures(record, "over_http", "calls")),
        "means": (_measures, _means(headline)),
        "headline": (_workloads, headline),
        "others": (_workloads, _figures(record, "workloads", "others")),
        "small": (_small, _figures(record, "workloads", "small")),
        "search_means": (_search_means, _figures(record, "search", "exact")),
        "search": (_searches, _figures(record, "search", "exact")),
        "masks": (_searches, _figures(record, "search", "others")),
        "callers": (_callers, _figures(record, "search", "load")),
        "hard": (_measures, _figures(record, "shadow", "hard")),
        "hnsw": (_indexes, _figures(record, "shadow", "hnsw")),
        "jobs": (_jobs, _figures(record, "computing", "jobs")),
        "reductions": (_reductions, _figures(record, "computing", "reductions")),
        "updates": (_updates, _figures(record, "updates")),
        "table_peers": (_table_peers, _figures(record, "tables", "peers")),
        "by_hand": (_by_hand, _figures(record, "tables", "by hand")),
        "table_writes": (_table_writes, _figures(record, "tables", "scaling")),
        "load": (_load, _figures(record, "mixed", "load")),
        "sweep": (_sweep, cases),
        "worst": (_worst, cases),
        "scaling": (_scaling, _figures(record, "scaling")),
    }

    def render_block(found: re.Match[str]) -> str:
        render, figures = blocks.get(found[2]) or (_measures, _figures(record, found[2]))
        return f"{found[1]}{render(figures) if figures else 'Nothing is recorded.'}\n{found[3]}"

    PAGE.write_text(_BLOCK.sub(render_block, PAGE.read_text()))
    if headline:
        chart.draw(headline, CHART)


def _figures(record: Record, section: str, group: str | None = None) -> list[Figure]:
    return [result for result in record.sections.get(section, {}).values() if result.get("group") == group]


def _means(workloads: list[Figure]) -> list[Figure]:
    """The geometric mean of the speed-up over the peer, for each way of timing a workload."""
    timings = (
        ("Kernel in process", "kernel_ms", KERNEL_GOAL),
        ("Whole call, results left on the server", "call_ms", CALL_GOAL),
        ("Whole call, results fetched on the local socket", "fetched_ms", FETCH_GOAL),
        ("Whole call, results fetched over TCP", "tcp_ms", None),
    )
    return [
        figure(
            name,
            statistics.geometric_mean(workload["peer_ms"] / workload[key] for workload in workloads),
            "times the peer",
            goal,
        )
        for name, key, goal in (timings if workloads else ())
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    lines = [headings, ["---"] + ["---:"] * (len(headings) - 1), *rows]
    cells = (
        [cell.replace("|", "\\|") if isinstance(cell, str) else number(cell) for cell in line]
        for line in lines
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _measures(figures: list[Figure]) -> str:
    rows = ([result["name"], f"{number(result['value'])} {result['unit']}"] for result in figures)
    return _table(["Measure", "Result"], rows)


def _lookups(jobs: list[Figure]) -> str:
    rows = (
        [*(job[key] for key in ("name", "rate", "peer_rate", "value")), job["rate"] / job["pooled_rate"]]
        for job in jobs
    )
    return _table(["Callers", "Calls a second", "Redis at its best", "×", "× Redis with a pool"], rows)


def _paths(calls: list[Figure]) -> str:
    rows = ([call[key] for key in ("name", "unary", "value", "local")] for call in calls)
    return _table(["Call", "`Run`, µs", "`Pipeline`, µs", "Local socket, µs"], rows)


def _transports(calls: list[Figure]) -> str:
    rows = ([call[key] for key in ("name", "grpc_ms", "proto_ms", "json_ms")] for call in calls)
    return _table(["Call", "Unary gRPC, ms", "HTTP with protobuf, ms", "HTTP with JSON, ms"], rows)


def _workloads(workloads: list[Figure]) -> str:
    headings = (
        "Workload",
        "Peer",
        "Peer ms",
        "Kernel ms",
        "Of copy limit",
        "Kernel ×",
        "Call ×",
        "Fetched ×",
        "Over TCP ×",
    )
    rows = (
        [
            *(workload[key] for key in ("name", "peer", "peer_ms", "kernel_ms")),
            f"{workload['copy_ms'] / workload['kernel_ms']:.0%}",
            workload["value"],
            *(workload["peer_ms"] / workload[key] for key in ("call_ms", "fetched_ms", "tcp_ms")),
        ]
        for workload in workloads
    )
    return _table(headings, rows)


def _small(workloads: list[Figure]) -> str:
    keys = "name", "peer", "peer_ms", "kernel_ms", "fetched_ms"
    rows = ([workload[key] for key in keys] for workload in workloads)
    return _table(["Workload", "Peer", "Peer ms", "Kernel ms", "Call ms, fetched"], rows)


def _searches(searches: list[Figure]) -> str:
    keys = "name", "peer", "peer_ms", "fetched_ms", "value"
    rows = ([*(search[key] for key in keys), search["peer_ms"] / search["tcp_ms"]] for search in searches)
    return _table(["Search", "Peer", "Peer ms", "Call ms", "×", "Over TCP ×"], rows)


def _search_means(searches: list[Figure]) -> str:
    """The geometric mean over the tables and metrics of each dtype and batch, with the range."""
    groups: dict[str, list[Figure]] = {}
    for search in searches:
        groups.setdefault(", ".join(search["name"].split(", ")[1::2]), []).append(search)
    rows = []
    for name, group in groups.items():
        ratios = [search["value"] for search in group]
        over_tcp = statistics.geometric_mean(search["peer_ms"] / search["tcp_ms"] for search in group)
        rows.append([name, statistics.geometric_mean(ratios), min(ratios), max(ratios), over_tcp])
    return _table(["Search", "Geometric mean ×", "Lowest ×", "Highest ×", "Mean over TCP ×"], rows)


def _callers(loads: list[Figure]) -> str:
    keys = "name", "rate", "peer_rate", "value"
    rows = ([*(load[key] for key in keys), load["tcp_rate"] / load["peer_rate"]] for load in loads)
    return _table(["Table", "Queries a second", "Faiss", "×", "Over TCP ×"], rows)


def _indexes(indexes: list[Figure]) -> str:
    rows = (
        [index["name"], f"{index['recall']:.3f}", index["value"], index["build_seconds"]] for index in indexes
    )
    return _table(["Search", "Recall", "ms a query", "Seconds to build"], rows)


def _jobs(jobs: list[Figure]) -> str:
    keys = "name", "peer", "peer_ms", "kernel_ms", "value"
    rows = ([*(job[key] for key in keys), job["peer_ms"] / job["fetched_ms"]] for job in jobs)
    return _table(["Job", "Peer", "Peer ms", "Kernel ms", "Kernel ×", "Fetched ×"], rows)


def _reductions(cases: list[Figure]) -> str:
    rows = []
    for name, group in itertools.groupby(cases, lambda case: case["name"].partition("[")[0]):
        ratios = {case["name"].removeprefix(name): case["value"] for case in group}
        lowest = min(ratios, key=ratios.__getitem__)
        rows.append([name, statistics.geometric_mean(ratios.values()), ratios[lowest], f"`{lowest}`"])
    return f"{_sweep_summary(cases)}\n\n{_table(['Op', 'Geometric mean ×', 'Lowest ×', 'Its layout'], rows)}"


def _updates(writes: list[Figure]) -> str:
    rows = ([write[key] for key in ("name", "large_ms", "small_ms", "value")] for write in writes)
    return _table(["Write", "1 GiB, ms", "10 MiB, ms", "Ratio"], rows)


def _table_peers(jobs: list[Figure]) -> str:
    rows = ([job[key] for key in ("name", "table_ms", "lancedb_ms", "pgvector_ms", "value")] for job in jobs)
    return _table(["Request", "tensorsift, ms", "LanceDB, ms", "pgvector, ms", "×"], rows)


def _by_hand(searches: list[Figure]) -> str:
    rows = (
        [
            own["name"].removeprefix("By hand: "),
            own["table_ms"],
            own["hand_ms"],
            own["value"],
            own["tcp_ms"] / own["tcp_hand_ms"],
        ]
        for own in searches
    )
    return _table(["Filter", "`search`, ms", "By hand, ms", "Ratio", "Ratio over TCP"], rows)


def _table_writes(writes: list[Figure]) -> str:
    rows = ([write[key] for key in ("name", "large_ms", "small_ms", "value")] for write in writes)
    return _table(["Write", "1,000,000 rows, ms", "10,000 rows, ms", "Ratio"], rows)


def _load(calls: list[Figure]) -> str:
    rows = (
        [call["name"], f"{call['calls']:,}", call["median_ms"], call["value"], call["slowest_ms"]]
        for call in calls
    )
    return _table(["Call", "Count", "Median ms", "p99 ms", "Slowest ms"], rows)


def _scaling(figures: list[Figure]) -> str:
    """Each workload has two figures in a row: its time, then its memory."""
    rows = (
        [time["trial"], time["small_ms"], time["large_ms"], time["value"], memory["value"]]
        for time, memory in zip(figures[::2], figures[1::2], strict=True)
    )
    return _table(["Workload", "ms", "ms at 10×", "Growth in time", "Growth in memory"], rows)


def _sweep_summary(cases: list[Figure]) -> str:
    ratios = [case["value"] for case in cases]
    return (
        f"Over {len(cases)} cases, the geometric mean is {number(statistics.geometric_mean(ratios))} "
        f"times the peer, and tensorsift is slower in {sum(ratio < 1 for ratio in ratios)}."
    )


def _large_ratios(cases: list[Figure]) -> list[float]:
    return [case["value"] for case in cases if case["peer_ms"] >= LARGE_PEER_MS]


def _sweep(cases: list[Figure]) -> str:
    families: dict[str, list[Figure]] = {}
    for case in cases:
        families.setdefault(case["name"].split()[0], []).append(case)
    rows = []
    for name, family in families.items():
        ratios, lowest_large = [case["value"] for case in family], min(_large_ratios(family), default="")
        rows.append([name, str(len(ratios)), statistics.geometric_mean(ratios), min(ratios), lowest_large])
    headings = "Family", "Cases", "Geometric mean ×", "Lowest ×", "Lowest × of the large cases"
    large = f"{len(_large_ratios(cases))} cases are *large*: their peer takes {LARGE_PEER_MS} ms or more."
    return f"{_sweep_summary(cases)}\n{large}\n\n{_table(headings, rows)}"


def _worst(cases: list[Figure]) -> str:
    worst = sorted(cases, key=lambda case: case["value"])[:WORST_SHOWN]
    rows = (
        [f"`{case['name']}`", *(case[key] for key in ("peer", "peer_ms", "kernel_ms", "value"))]
        for case in worst
    )
    return _table(["Case", "Peer", "Peer ms", "Kernel ms", "Kernel ×"], rows)
