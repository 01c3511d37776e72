"""Every metric, defined once: the exposition and the manual's table both follow from `METRICS`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from mq import __version__
from mq.exporter.scrape import NodeReadings, ProcessStats, Scrape, TopicTotals
from mq.monitor import probes
from mq.monitor.lag import GroupLag
from mq.protocol import errors
from mq.protocol.control import CoordinatorStatus
from mq.protocol.stats import LATENCY_BOUNDS_SECONDS, ClusterCounts, Latencies, ShardStats

Series = Iterable[tuple[tuple[object, ...], float | Latencies]]

_USUAL_ERRORS = (
    *(errors.Busy, errors.NotLeader, errors.Unavailable, errors.NotEnoughReplicas),
    *(errors.DiskFull, errors.StorageFailed, errors.CorruptRecord, errors.Unauthorized),
)
"""These begin at 0, because `rate` misses the step by which a series first appears."""


class SeriesSource(NamedTuple):
    labels: tuple[str, ...]
    read: Callable[[Scrape], Series]


class Metric(NamedTuple):
    name: str
    source: SeriesSource
    meaning: str

    @property
    def kind(self) -> Literal["counter", "histogram", "gauge"]:
        """Its name tells, by Prometheus's conventions."""
        if self.name.endswith("_duration_seconds"):
            return "histogram"
        return "counter" if self.name.endswith("_total") else "gauge"


def _node(read: Callable[[NodeReadings], float | None]) -> SeriesSource:
    return SeriesSource((), lambda s: [] if (value := read(s.readings)) is None else [((), value)])


def _cluster(read: Callable[[ClusterCounts], float]) -> SeriesSource:
    return _node(
        lambda r: read(r.sample.router.cluster) if r.sample and r.sample.router.revision else None
    )


def _coordinator(read: Callable[[CoordinatorStatus], float]) -> SeriesSource:
    return _node(lambda r: read(r.coordinator) if r.coordinator else None)


def _shard(read: Callable[[ShardStats], float | Latencies]) -> SeriesSource:
    return SeriesSource(("shard",), lambda s: (((n,), read(each)) for n, each in s.shards.items()))


def _topic(read: Callable[[TopicTotals], float]) -> SeriesSource:
    return SeriesSource(("topic",), lambda s: (((name,), read(t)) for name, t in s.topics.items()))


def _group(read: Callable[[GroupLag], float]) -> SeriesSource:
    return SeriesSource(
        ("group", "topic"), lambda s: (((g.group, g.topic), read(g)) for g in s.lags)
    )


def _process(read: Callable[[ProcessStats], float]) -> SeriesSource:
    return SeriesSource(
        ("process",), lambda s: (((role,), read(p)) for role, p in s.readings.processes.items())
    )


def _ring_fills(scrape: Scrape) -> Series:
    for number, fill in enumerate(scrape.router.rings if scrape.router else ()):
        yield (number, "requests"), fill.requests
        yield (number, "replies"), fill.replies


def _ring_backlogs(scrape: Scrape) -> Series:
    rings = scrape.router.rings if scrape.router else ()
    return (((number,), fill.backlog_bytes) for number, fill in enumerate(rings))


def _turn_durations(scrape: Scrape) -> Series:
    return (((role,), turns.durations) for role, turns in scrape.turns.items())


def _stalls(scrape: Scrape) -> Series:
    for role, turns in scrape.turns.items():
        yield from (((role, cause), seconds) for cause, seconds in turns.stall_seconds.items())


def _errors(scrape: Scrape) -> Series:
    usual = {error.__name__ for error in _USUAL_ERRORS if scrape.has_totals}
    return (((name,), scrape.errors[name]) for name in sorted(usual | set(scrape.errors)))


# fmt: off
METRICS = (
    Metric("mq_node_info",
           SeriesSource(("node", "version"), lambda s: [((s.readings.node_id, __version__), 1)]),
           "Always 1"),
    Metric("mq_node_ready", _node(lambda r: probes.why_unready(r.sample) is None),
           "1 while `/ready` succeeds"),
    Metric("mq_messages_in_total", _shard(lambda s: s.traffic.messages_in),
           "Records appended as leader. A retry counts once"),
    Metric("mq_bytes_in_total", _shard(lambda s: s.traffic.bytes_in),
           "Their bytes, as stored"),
    Metric("mq_messages_out_total", _shard(lambda s: s.traffic.messages_out),
           "Offsets served to consumers"),
    Metric("mq_bytes_out_total", _shard(lambda s: s.traffic.bytes_out),
           "Their bytes, as stored"),
    Metric("mq_replication_bytes_in_total", _shard(lambda s: s.replication_bytes_in),
           "Bytes copied from leaders"),
    Metric("mq_replication_bytes_out_total", _shard(lambda s: s.replication_bytes_out),
           "Bytes served to followers"),
    Metric("mq_produce_duration_seconds", _shard(lambda s: s.produce_latencies),
           "From a shard taking a produce request to its reply, with the wait for replicas"),
    Metric("mq_fetch_duration_seconds", _shard(lambda s: s.fetch_latencies),
           "From a fetch having records to its reply, without the wait for records"),
    Metric("mq_errors_total", SeriesSource(("error",), _errors),
           "Requests, batches and fetch positions that the router or a shard refused, "
           "and batches that the Kafka listener did"),
    Metric("mq_kafka_connections",
           SeriesSource((), lambda s: [((), s.kafka.connections)] if s.kafka else []),
           "Open connections of Kafka clients. Absent without `kafka_listen`"),
    Metric("mq_ring_fill_ratio", SeriesSource(("shard", "ring"), _ring_fills),
           "How full the ring of `requests` or `replies` is at the scrape, from 0 to 1"),
    Metric("mq_ring_backlog_bytes", SeriesSource(("shard",), _ring_backlogs),
           "Requests that wait in the router for room in the ring"),
    Metric("mq_replicas", _shard(lambda s: s.replicas),
           "Replicas held"),
    Metric("mq_leaders", _shard(lambda s: s.leaders),
           "Partitions led"),
    Metric("mq_under_replicated_leaders", _shard(lambda s: s.under_replicated),
           "Partitions led that have a replica outside the ISR"),
    Metric("mq_faulty_replicas", _shard(lambda s: s.faulty_replicas),
           "Replicas whose log is damaged or has failed"),
    Metric("mq_short_of_files", _shard(lambda s: s.short_of_files),
           "1 for 10 s after the shard has run out of file descriptors"),
    Metric("mq_too_many_connections", _node(lambda r: r.sample and r.sample.router.short_of_files),
           "1 for 10 s after the router has closed a connection for lack of file descriptors"),
    Metric("mq_disk_full", _shard(lambda s: s.disk_full),
           "1 while the shard takes no records for lack of space"),
    Metric("mq_disk_size_bytes", _node(lambda r: r.disk_size_bytes),
           "The size of the data folder's file system"),
    Metric("mq_disk_free_bytes", _node(lambda r: r.disk_free_bytes),
           "What is free on it"),
    Metric("mq_disk_reserve_bytes", _node(lambda r: r.disk_reserve_bytes),
           "The free space at which the disk counts as full"),
    Metric("mq_log_bytes", _shard(lambda s: sum(t.size_bytes for t in s.topics.values())),
           "The records on disk, followers included"),
    Metric("mq_process_cpu_seconds_total", _process(lambda p: p.cpu_seconds),
           "CPU time of `supervisor`, `router`, `kafka`, `shard-N`, `coordinator` and `exporter`"),
    Metric("mq_process_resident_bytes", _process(lambda p: p.resident_bytes),
           "Resident memory. A ring counts at both its ends"),
    Metric("mq_process_start_time_seconds", _process(lambda p: p.started_at),
           "When the process started, in Unix time"),
    Metric("mq_loop_turn_duration_seconds", SeriesSource(("process",), _turn_durations),
           "How long a turn of the loop of `router`, `kafka` or `shard-N` takes"),
    Metric("mq_loop_stall_seconds_total", SeriesSource(("process", "cause"), _stalls),
           "The time in turns of over 5 ms, by cause: `work`, `gc`, `gil` or `off_cpu`"),
    Metric("mq_topic_messages_in_total", _topic(lambda t: t.traffic.messages_in),
           "Records appended to the topic on this node"),
    Metric("mq_topic_bytes_in_total", _topic(lambda t: t.traffic.bytes_in),
           "Their bytes"),
    Metric("mq_topic_messages_out_total", _topic(lambda t: t.traffic.messages_out),
           "Offsets of the topic served on this node"),
    Metric("mq_topic_bytes_out_total", _topic(lambda t: t.traffic.bytes_out),
           "Their bytes"),
    Metric("mq_topic_log_bytes", _topic(lambda t: t.size_bytes),
           "The topic's records on this node's disk"),
    Metric("mq_cluster_nodes", _cluster(lambda c: c.nodes),
           "Registered nodes"),
    Metric("mq_cluster_dead_nodes", _cluster(lambda c: c.dead_nodes),
           "Those that are down"),
    Metric("mq_cluster_full_nodes", _cluster(lambda c: c.full_nodes),
           "Those that are up, with a full disk"),
    Metric("mq_cluster_partitions", _cluster(lambda c: c.partitions),
           "Partitions, internal ones included"),
    Metric("mq_cluster_offline_partitions", _cluster(lambda c: c.offline),
           "Those without a leader"),
    Metric("mq_cluster_under_replicated_partitions", _cluster(lambda c: c.under_replicated),
           "Those with a leader, and a replica outside the ISR"),
    Metric("mq_cluster_below_min_isr_partitions", _cluster(lambda c: c.below_min_isr),
           "Those with a leader, and an ISR below `min.insync.replicas`"),
    Metric("mq_cluster_elections_total", _cluster(lambda c: c.elections),
           "Times that a partition got another leader"),
    Metric("mq_cluster_isr_shrinks_total", _cluster(lambda c: c.isr_shrinks),
           "Times that an ISR lost members"),
    Metric("mq_cluster_isr_expansions_total", _cluster(lambda c: c.isr_expansions),
           "Times that an ISR gained members"),
    Metric("mq_coordinator_active", _node(lambda r: r.coordinator is not None),
           "1 on the node whose coordinator is active"),
    Metric("mq_coordinator_store_up", _coordinator(lambda c: c.store_error is None),
           "1 while the store answers it"),
    Metric("mq_coordinator_possible_losses",
           _coordinator(lambda c: sum(not loss.acknowledged for loss in c.possible_losses)),
           "Possible losses of acknowledged records that no operator has taken note of"),
    Metric("mq_coordinator_possible_loss_time_seconds",
           _coordinator(lambda c: max([0, *(p.timestamp_ms for p in c.possible_losses)]) / 1000),
           "When acknowledged records may last have been lost, in Unix time, or 0"),
    Metric("mq_group_lag_messages", _group(lambda g: g.messages),
           "Offsets not yet committed, over all partitions"),
    Metric("mq_group_lag_seconds", _group(lambda g: g.seconds),
           "The age of the oldest record not yet committed"),
    Metric("mq_group_members", _group(lambda g: g.members),
           "Members of the group"),
    Metric("mq_group_unmeasured_partitions", _group(lambda g: g.unmeasured_partitions),
           "Partitions left out of the lag because no leader answered"),
    Metric("mq_group_lag_age_seconds", _node(lambda r: r.now - r.lag.began_at if r.lag else None),
           "How long ago the lag was measured. Absent if it could not be"),
    Metric("mq_omitted_series",
           SeriesSource(("of",), lambda s: (((of,), n) for of, n in s.omitted.items())),
           "The `topics`, and the pairs of group and topic (`groups`), left out of this scrape"),
)
# fmt: on

_BUCKETS = (*map(str, LATENCY_BOUNDS_SECONDS), "+Inf")


def render(readings: NodeReadings) -> bytes:
    """Prometheus's text format."""
    return generate_latest(_Families(Scrape(readings)))


class _Families(Collector):
    def __init__(self, scrape: Scrape) -> None:
        self._scrape = scrape

    def collect(self) -> Iterator[Family]:
        return (_family(metric, metric.source.read(self._scrape)) for metric in METRICS)


def _family(metric: Metric, series: Series) -> Family:
    name, (labels, _), meaning = metric
    if metric.kind == "histogram":
        histogram = HistogramMetricFamily(name, meaning, labels=labels)
        for values, latencies in series:
            assert isinstance(latencies, Latencies)
            buckets = list(zip(_BUCKETS, accumulate(latencies.counts), strict=True))
            histogram.add_metric([*map(str, values)], buckets, latencies.total_seconds)
        return histogram
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    family = kind(name, meaning, labels=labels)
    for values, value in series:
        assert not isinstance(value, Latencies)
        family.add_metric([*map(str, values)], value)
    return family
