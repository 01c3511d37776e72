"""The Kafka workload: unmodified clients, in the roles of `tests/kafka/clients`."""

from collections import Counter

from tests.kafka.clients.kills import await_progress
from tests.kafka.clients.loads import Pipeline, Promise, Stream
from tests.kafka.clients.programs import Clients

_NO_REBOOTSTRAP = {"metadata.recovery.strategy": "none"}
"""With every broker down, librdkafka 2.16 drops them all, yet waits on one with its offsets."""


class KafkaClients:
    """confluent-kafka and aiokafka each produce and read in a group. The first also copies."""

    faults = ()

    def __init__(self, bed):
        self._clients = Clients(bed.folder, bed.cluster)
        self.errors = Counter()  # A send that fails ends the run at once.

    def __enter__(self):
        clients = self._clients.__enter__()
        confluent, aiokafka = map(clients.python_player, ("with_confluent", "with_aiokafka"))
        idempotent = {"enable.idempotence": True}
        once = Stream(clients, confluent, "confluent-kafka", Promise.ONCE, idempotent)
        self._loads = [
            once,
            Pipeline(clients, confluent, once, {}, _NO_REBOOTSTRAP),
            Stream(clients, aiokafka, "aiokafka", Promise.KEPT, members=[{}]),
        ]
        return self

    def __exit__(self, *exception):
        self._clients.__exit__(*exception)

    def flows(self):
        await_progress(self._clients, self._loads)

    def stop(self):
        for load in self._loads:
            load.stop_sending()

    def anomalies(self):
        for load in self._loads:
            try:
                load.judge()
            except AssertionError as found:
                yield str(found)

    def summary(self):
        counts = (f"{load.name} {len(self._clients.records(load.name)):,}" for load in self._loads)
        return f"records of {', '.join(counts)}"
