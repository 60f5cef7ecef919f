"""Draws the chart of docs/performance.md: each headline workload's speed against its fastest peer."""

from pathlib import Path

from benchmarks.record import Figure

#: For each series: the key of its time in a figure, its label, its colour and its marker.
SERIES = (
    ("kernel_ms", "Kernel in process", "#0072b2", "o"),
    ("call_ms", "Whole call, results left on the server", "#009e73", "s"),
    ("fetched_ms", "Whole call, fetched locally", "#d55e00", "^"),
)
TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50)


def draw(workloads: list[Figure], path: Path) -> None:
    import matplotlib  # Slow to import, and needed only with --record.
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas((9, 1.4 + 0.24 * len(workloads)), layout="constrained")
    axes, names = canvas.subplots(), [workload["name"] for workload in workloads]
    axes.set(
        xscale="log", xlabel="Times as fast as the fastest of NumPy, PyTorch and ONNX Runtime in process"
    )
    axes.set_xticks(TICKS, map(str, TICKS))
    for key, label, colour, marker in SERIES:
        ratios = [workload["peer_ms"] / workload[key] for workload in workloads]
        axes.plot(ratios, names, marker, color=colour, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(color="#e5e5e5")
    axes.minorticks_off()
    canvas.legend(loc="outside upper center", ncols=len(SERIES), frameon=False)
    # With a fixed salt and no date, the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        canvas.savefig(path, metadata={"Date": None, "Creator": None})
