"""Prometheus metrics. Every label's value comes from a fixed set of the server's own, never from a caller."""

import bisect
import collections
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

import tensorsift
from tensorsift import Error, FailedPrecondition
from tensorsift_kernels import counters
from tensorsift_server.rpc.server import Server
from tensorsift_server.telemetry.trace import Phase, Trace

#: From a tiny call to a transfer of gigabytes.
BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_CALL_LABELS = ("method", "op", "device")


def listen(host: str, port: int) -> int:
    """Serve /metrics until the process ends, and return the port's number."""
    try:
        listener, _ = prometheus.start_http_server(port, host.strip("[]"))
    except OSError as error:
        message = f"cannot serve metrics on {host}:{port}: {error.strerror}"
        raise FailedPrecondition("CANNOT_LISTEN", message) from None
    return listener.server_port


class _Series:
    """The totals of one kind of call. The library's own metrics take locks, which slow a look-up."""

    __slots__ = ("counts", "received", "seconds", "sent")

    def __init__(self) -> None:
        #: For each bucket, and then for what is beyond the last.
        self.counts = [0] * (len(BUCKETS) + 1)
        self.seconds = 0.0
        self.received = self.sent = 0

    def add(self, seconds: float, received: int, sent: int) -> None:
        self.counts[bisect.bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds
        self.received += received
        self.sent += sent


class Metrics(Collector):
    """The server's metrics. The event loop counts calls, and the scraping thread reads the gauges."""

    def __init__(self, server: Server, data_dir: Path | None) -> None:
        self._server, self._data_dir = server, data_dir
        self._series: dict[tuple[str, str, str], _Series] = collections.defaultdict(_Series)
        self._phases: dict[Phase, float] = collections.defaultdict(float)
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._errors = prometheus.Counter(
            "tensorsift_errors_total", "Failed calls.", (*_CALL_LABELS, "code", "reason")
        )
        self._queue = prometheus.Histogram(
            "tensorsift_queue_seconds", "Each call's wait for a worker.", ["device"], buckets=BUCKETS
        )
        self._sync = prometheus.Histogram(
            "tensorsift_sync_seconds", "Each durable write's wait for the disk.", buckets=BUCKETS
        )

    def attach(self) -> None:
        prometheus.REGISTRY.register(self)
        self._server.call_log.metrics = self

    def count_inline(self, labels: tuple[str, str, str], seconds: float, received: int, sent: int) -> None:
        self._series[labels].add(seconds, received, sent)
        self._phases["run"] += seconds

    def count(self, trace: Trace, seconds: float, error: Error | None) -> None:
        labels = trace.method, trace.op, trace.device
        self._series[labels].add(seconds, trace.received, trace.sent)
        if error:
            self._errors.labels(*labels, error.code.name, error.reason).inc()
        phases = trace.seconds.copy()  # A scan that this call has abandoned may still mark its trace.
        for phase, spent in phases.items():
            self._phases[phase] += spent
        if "queue" in phases:
            self._queue.labels(trace.device).observe(phases["queue"])
        if "sync" in phases:
            self._sync.observe(phases["sync"])

    def collect(self) -> Iterator[Metric]:
        server = self._server
        yield InfoMetricFamily("tensorsift_build", "The release.", {"version": tensorsift.__version__})
        yield GaugeMetricFamily("tensorsift_serving", "1 if health checks pass.", not server.unready())
        yield GaugeMetricFamily("tensorsift_calls_in_flight", "Admitted calls.", server.admission.calls)
        yield GaugeMetricFamily("tensorsift_pipelines", "Open streams.", len(server.pipelines.streams))
        yield GaugeMetricFamily("tensorsift_stored_tensors", "Names.", len(server.executor.store.catalogue))
        phases = CounterMetricFamily("tensorsift_phase_seconds", "Where calls' time went.", labels=["phase"])
        for phase, spent in self._phases.copy().items():
            phases.add_metric([phase], spent)
        yield phases
        optimisations = CounterMetricFamily(
            "tensorsift_optimisations", "Uses of each optimisation.", labels=["name"]
        )
        for name, uses in counters.OPTIMISATIONS.copy().items():
            optimisations.add_metric([name], uses)
        yield optimisations
        yield from self._calls()
        yield from self._devices()
        if self._data_dir:
            disk = shutil.disk_usage(self._data_dir)
            yield GaugeMetricFamily("tensorsift_disk_free_bytes", "Of the data's file system.", disk.free)
            yield GaugeMetricFamily("tensorsift_disk_size_bytes", "Of the data's file system.", disk.total)

    def _calls(self) -> Iterator[Metric]:
        seconds = HistogramMetricFamily(
            "tensorsift_call_seconds", "Finished calls, failed or not.", labels=_CALL_LABELS
        )
        bounds = [*map(floatToGoString, BUCKETS), "+Inf"]
        received: dict[str, int] = collections.defaultdict(int)
        sent = received.copy()
        for labels, series in self._series.copy().items():
            seconds.add_metric(
                labels, list(zip(bounds, itertools.accumulate(series.counts), strict=True)), series.seconds
            )
            received[labels[0]] += series.received
            sent[labels[0]] += series.sent
        yield seconds
        for name, text, totals in ("received", "Of requests.", received), ("sent", "Of replies.", sent):
            family = CounterMetricFamily(f"tensorsift_{name}_bytes", text, labels=["method"])
            for method, nbytes in totals.items():
                family.add_metric([method], nbytes)
            yield family

    def _devices(self) -> Iterator[Metric]:
        used = GaugeMetricFamily(
            "tensorsift_memory_bytes", "What holds the budget.", labels=["device", "use"]
        )
        limit = GaugeMetricFamily("tensorsift_memory_limit_bytes", "The budget.", labels=["device"])
        calls = GaugeMetricFamily("tensorsift_device_calls", "Calls running or queued.", labels=["device"])
        up = GaugeMetricFamily("tensorsift_device_up", "0 once it has failed.", labels=["device"])
        for device in self._server.executor.pool:
            for use, nbytes in device.memory.by_use().items():
                used.add_metric([device.name, use], nbytes)
            limit.add_metric([device.name], device.memory.limit)
            calls.add_metric([device.name], sum(device.queued))
            up.add_metric([device.name], not device.fault)
        yield from (used, limit, calls, up)
