"""Reads the Prometheus metrics of a server that was started with `--metrics-listen`."""

import re
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def scrape(server):
    url = re.search(r"metrics are at (\S+/metrics)", server.log())[1]
    with urllib.request.urlopen(url) as reply:
        return reply.read().decode()


def total(text, metric, /, **labels):
    """The sum of the metric's samples that have these labels."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(
        sample.value
        for sample in samples
        if sample.name == metric and labels.items() <= sample.labels.items()
    )


def growth(server, action):
    """A function that gives how much a metric grew while `action` ran."""
    before = scrape(server)
    action()
    after = scrape(server)
    return lambda metric, /, **labels: total(after, metric, **labels) - total(before, metric, **labels)
