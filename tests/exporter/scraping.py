"""Reads a node's metrics and probes as Prometheus would."""

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.waiting import eventually


def get(cluster, node_id, page="metrics", method="GET"):
    url = cluster.metrics_url(node_id, page)
    return urllib3.request(method, url, retries=False, timeout=30)


class Scraped:
    def __init__(self, text):
        self.text = text
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels, or `None` if there are none."""
        found = [
            s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()
        ]
        return sum(found) if found else None


def scrape(cluster, node_id=1, until=lambda _: True):
    def attempt():
        scraped = Scraped(get(cluster, node_id).data.decode())
        return scraped if scraped("mq_node_ready") and until(scraped) else None

    return eventually(attempt)
