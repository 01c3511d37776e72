"""The workload that every run has: a plain topic, which is also the probe for downtime."""

from tests.faults.load import Traffic
from tests.faults.observing import create

PARTITIONS = 6  # one led by each shard of each node
PERIOD_SECONDS = 0.1


class Stream(Traffic):
    """Every partition gets a record each period, so a gap in acknowledgements is downtime."""

    faults = ()

    def __init__(self, bed):
        topic = create(
            bed.cluster, "stream", partitions=PARTITIONS, config={"segment.bytes": "256KiB"}
        )
        pace = {"burst": PARTITIONS, "pause": PERIOD_SECONDS}
        super().__init__(bed.cluster.servers, topic, value_bytes=2000, **pace)

    def summary(self):
        return f"{len(self.history.final.offsets):,} records"
