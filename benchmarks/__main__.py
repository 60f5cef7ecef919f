"""Runs sections of the benchmark, and compares their figures with the recorded ones."""

import importlib
import itertools
import math
import re
import time
from collections.abc import Callable, Iterator

import click

from benchmarks import report
from benchmarks.record import LAST_RUN, RECORDED, Figure, Record, Trial, meets_goal
from benchmarks.timing import other_cpu_seconds

#: Each section is a module with `trials()`, or with `measure()` if it cannot be run in parts.
SECTIONS = (
    "lookups",
    "workloads",
    "search",
    "shadow",
    "computing",
    "updates",
    "tables",
    "mixed",
    "sweep",
    "scaling",
    "wire",
    "over_http",
)
ON_REQUEST = ("gpu",)
DISTURBED_CORES = 0.25  # If other processes use more than this during a trial, its figures are marked.


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS + ON_REQUEST))
@click.option("--only", default="", metavar="REGEX", help="Run the trials whose names match.")
@click.option("--seconds", default=math.inf, help="Start no trial after this long.")
@click.option("--resume", is_flag=True, help="Skip the trials that the last run finished undisturbed.")
@click.option("--record", is_flag=True, help="Rewrite the recorded figures and docs/performance.md.")
def main(sections: tuple[str, ...], only: str, seconds: float, resume: bool, record: bool) -> None:
    """Run these sections, or all but "gpu". The exit status is 1 if a figure has regressed."""
    if not resume:
        LAST_RUN.unlink(missing_ok=True)
    run, recorded, stop = Record(LAST_RUN), Record(RECORDED), time.monotonic() + seconds
    sections = sections or SECTIONS
    trials = ((section, *trial) for section in sections for trial in _trials(section))
    for section, name, measure in itertools.takewhile(lambda _: time.monotonic() < stop, trials):
        done = [result for result in run.sections.get(section, {}).values() if "disturbed" not in result]
        finished = {result.get("trial", result["name"]) for result in done}
        if name in finished or not re.search(only, name):
            continue
        figures = _run_trial(measure)
        if any(recorded.has_regressed(section, result) for result in figures):
            figures = _run_trial(measure)  # Noise may explain a regression. The second result stands.
        run.add(
            section, (result if result["name"] == name else {**result, "trial": name} for result in figures)
        )
        run.save()
        for result in figures:
            click.echo(_format_result(section, result, recorded))
    is_whole = not only and time.monotonic() < stop
    if time.monotonic() >= stop:
        click.echo("Out of time; go on with --resume.")
    regressed = [
        _format_result(section, result, recorded)
        for section, figures in run.sections.items()
        for result in figures.values()
        if recorded.has_regressed(section, result)
    ]
    click.echo("\n".join(["", *report.summaries(run), f"Regressions: {len(regressed)}", *regressed]))
    if record:
        for section, figures in run.sections.items():
            if is_whole and section in sections:
                recorded.sections.pop(section, None)
            recorded.add(section, figures.values())
        recorded.save()
        report.publish(Record(RECORDED))
    elif regressed:
        raise SystemExit(1)


def _trials(section: str) -> Iterator[Trial]:
    module = importlib.import_module(f"benchmarks.{section}")
    return module.trials() if hasattr(module, "trials") else iter([(section, module.measure)])


def _run_trial(measure: Callable[[], list[Figure]]) -> list[Figure]:
    """Run a trial, and mark its figures as disturbed if other processes were busy meanwhile."""
    start, before = time.monotonic(), other_cpu_seconds()
    figures = measure()
    cores = (other_cpu_seconds() - before) / (time.monotonic() - start)
    return [{**result, "disturbed": cores} for result in figures] if cores > DISTURBED_CORES else figures


def _format_result(section: str, result: Figure, recorded: Record) -> str:
    notes = [f"{key[:-3]} {report.number(value)} ms" for key, value in result.items() if key.endswith("_ms")]
    notes += [f"{key} {report.number(value)}/s" for key, value in result.items() if key.endswith("rate")]
    if "peer" in result:
        notes.insert(0, result["peer"])
    if old := recorded.find(section, result["name"]):
        notes.append(f"recorded {report.number(old['value'])}")
    if "disturbed" in result:
        notes.append(f"DISTURBED by {result['disturbed']:.1f} cores")
    if not meets_goal(result):
        notes.append(f"MISSES {report.number(result['goal'])}")
    if recorded.has_regressed(section, result):
        notes.append("REGRESSED")
    return (
        f"{section}: {result['name']}: {report.number(result['value'])} {result['unit']} ({', '.join(notes)})"
    )


if __name__ == "__main__":
    main()
