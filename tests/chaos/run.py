"""One chaos run: workloads on a bed, a seeded schedule of faults, and the verdict.

A workload is a context manager made from a `Bed`, like `stream.Stream`. It has:

- `faults`, those that harm its own clients;
- `flows()`, which waits until new work gets through;
- `stop()`, and after it `anomalies()`, `summary()` and `errors`, its failed sends by class.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from random import Random

import mq
from tests.chaos.bed import Bed
from tests.chaos.faults import FAULTS, Scene
from tests.chaos.groups import Groups
from tests.chaos.growth import Growth
from tests.chaos.kafka_clients import KafkaClients
from tests.chaos.pipeline import Pipeline
from tests.chaos.replicas import disagreements
from tests.chaos.stream import Stream
from tests.chaos.table import Table
from tests.faults.load import PATIENCE_SECONDS

WORKLOADS = {
    "stream": Stream,
    "groups": Groups,
    "table": Table,
    "pipeline": Pipeline,
    "kafka": KafkaClients,
    "growth": Growth,
}


def all_faults(workloads):
    return [*FAULTS, *(fault for name in workloads for fault in WORKLOADS[name].faults)]


def schedule(seed, faults, count):
    """Shuffled rounds of all the kinds, so that each comes equally often."""
    random, drawn = Random(seed), []
    while len(drawn) < count:
        drawn += random.sample(faults, len(faults))
    return drawn[:count]


def run(folder, seed, faults, workload_names, report, *, isolated, patient):
    """Fills in the report. It raises if the cluster does not heal, or if there is an anomaly."""
    makers = dict(WORKLOADS)
    if patient:
        makers["pipeline"] = partial(Pipeline, second_timeout=PATIENCE_SECONDS)
    with ExitStack() as cleanup:
        bed = cleanup.enter_context(Bed(folder, isolated=isolated))
        workloads = {name: cleanup.enter_context(makers[name](bed)) for name in workload_names}
        probe = workloads["stream"]
        _heal(bed, workloads)
        for number, fault in enumerate(faults):
            scene = Scene(bed, probe, workloads, Random(f"{seed} {number}"))
            report.begin(fault.name, scene)
            began = time.monotonic()
            fault.inflict(scene)
            _heal(bed, workloads)
            report.end(fault.name, probe.longest_gap(began), time.monotonic() - began)
        for workload in workloads.values():
            workload.stop()
        for name, workload in workloads.items():
            found = [*workload.anomalies(), *_failed_sends(workload.errors)]
            report.judge(name, workload.summary(), found)
        report.judge("replicas", "compared", [*_lasting_disagreements(bed), *_losses(bed)])
        assert not report.anomalies, "there are anomalies"


def _heal(bed, workloads):
    # Until a record gets through, the nodes may not have noticed that anything is wrong.
    workloads["stream"].flows()
    bed.await_health()
    with ThreadPoolExecutor(len(workloads)) as threads:
        list(threads.map(lambda workload: workload.flows(), workloads.values()))


def _failed_sends(errors):
    return [f"failed sends: {count} with {error.__name__}" for error, count in errors.items()]


def _lasting_disagreements(bed):
    """A follower may be a moment behind, and compaction replaces files while they are read."""
    deadline = time.monotonic() + PATIENCE_SECONDS / 3
    while True:
        try:
            found = disagreements(bed.cluster)
        except (FileNotFoundError, mq.CorruptRecord) as error:
            found = [f"unreadable replica: {error}"]
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.5)


def _losses(bed):
    with mq.Admin(bed.cluster.servers) as admin:
        return [f"possible loss: {loss}" for loss in admin.describe_coordinator().possible_losses]
