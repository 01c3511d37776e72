"""What an operator sees of the listener."""

from mq.testing import Cluster
from tests.exporter.scraping import scrape
from tests.kafka.producing import new_topic, produce_request
from tests.kafka.raw import RawClient


def test_a_scrape_has_the_listeners_usage_connections_and_refusals():
    def has_all(seen):
        invalid = seen("mq_errors_total", error="InvalidRequest")
        return (seen("mq_kafka_connections"), invalid) == (2, 1)

    with Cluster(kafka=True, metrics=True) as node:
        topic, address = new_topic(node), node.kafka_address(1)
        with RawClient(address) as client, RawClient(address):
            client.ask(produce_request([("absent", [(0, b""), (1, b"")]), (topic, [(7, b"")])]))
            client.ask(produce_request([(topic, [(0, b"")])], acks=5))
            seen = scrape(node, until=has_all)
        assert seen("mq_errors_total", error="UnknownTopic") == 3
        assert seen("mq_process_cpu_seconds_total", process="kafka") > 0
        assert seen("mq_process_resident_bytes", process="kafka") > 0
        scrape(node, until=lambda seen: seen("mq_kafka_connections") == 0)
