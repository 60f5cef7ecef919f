"""Interleaved timing: contenders take turns, so that noise on the machine affects them all alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import psutil

#: Functions to time, by name. None stands for a peer that cannot run the case.
Contenders = Mapping[str, Callable[[], object] | None]

MIN_ROUNDS = 3
MAX_ROUNDS = 101
#: After each of its first two calls, a peer is dropped if it is this many times slower than the best peer.
#: The first call pays for page faults, hence its wider margin.
DROP_MARGINS = (8.0, 2.0)
MIN_DROP_MS = 30.0  # A peer whose first call is faster than this always gets a second.


def race(
    ours: Contenders, peers: Contenders, seconds: float, before_each: Callable[[], object] | None = None
) -> dict[str, float]:
    """The median milliseconds of each contender, over about `seconds` of rounds.

    Each round runs the contenders in a new random order. The first round only warms up.
    """
    running = {name: run for name, run in {**ours, **peers}.items() if run}
    samples: dict[str, list[float]] = {name: [] for name in running}

    def run_round() -> None:
        for name in random.sample(list(running), len(running)):
            if before_each:
                before_each()
            start = time.perf_counter()
            running[name]()
            samples[name].append((time.perf_counter() - start) * 1e3)

    for margin, min_drop_ms in zip(DROP_MARGINS, (MIN_DROP_MS, 0), strict=True):
        run_round()
        best = {name: min(samples[name]) for name in peers if name in running}
        for name, ms in best.items():
            if ms > max(margin * min(best.values()), min_drop_ms):
                del running[name]
    stop = time.perf_counter() + seconds
    for rounds in range(1, MAX_ROUNDS):
        if rounds >= MIN_ROUNDS and time.perf_counter() > stop:
            break
        run_round()
    return {name: statistics.median(samples[name][1:]) for name in running}


def timer(call: Callable[[], object], calls: int) -> Callable[[], float]:
    """A function that gives the median seconds of this many calls."""

    def median_seconds() -> float:
        seconds = []
        for _ in range(calls):
            began = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - began)
        return statistics.median(seconds)

    return median_seconds


def interleaved(rounds: int, *timers: Callable[[], float]) -> list[float]:
    """Each timer's median over `rounds` interleaved rounds, after a round to warm up."""
    taken = [[measure_once() for measure_once in timers] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*taken, strict=True)]


def fastest(times: Mapping[str, float], among: Contenders) -> tuple[str, float]:
    return min(((name, times[name]) for name in among if name in times), key=lambda pair: pair[1])


def other_cpu_seconds() -> float:
    """The machine's CPU seconds so far, less those of this process and its children."""
    machine, this = psutil.cpu_times(), psutil.Process()
    ours = sum(sum(process.cpu_times()[:4]) for process in (this, *this.children()))
    return machine.user + machine.nice + machine.system - ours
