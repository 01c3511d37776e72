"""confluent-kafka, kafka-python and aiokafka, side by side on one cluster."""

from tests.kafka.clients.kills import ride_out_kills
from tests.kafka.clients.loads import Pipeline, Promise, Stream

_COMMITTED = {"isolation_level": "read_committed"}


def through_kills(bed):
    """Each Python client produces, reads in a group and copies exactly once, through two kills."""
    confluent, kafka_python, aiokafka = (
        bed.python_player(f"with_{name}") for name in ("confluent", "kafka_python", "aiokafka")
    )
    loads = []
    for player, name, by_default, reader in (
        (confluent, "confluent-kafka", Promise.KEPT, {}),
        (kafka_python, "kafka-python", Promise.ONCE, _COMMITTED),
        (aiokafka, "aiokafka", Promise.KEPT, _COMMITTED),
    ):
        stream = Stream(bed, player, name, by_default)
        loads += [stream, Pipeline(bed, player, stream, reader)]
    for player, name, settings in (
        (confluent, "confluent-kafka-idempotent", {"enable.idempotence": True}),
        (aiokafka, "aiokafka-idempotent", {"enable_idempotence": True}),
    ):
        loads.append(Stream(bed, player, name, Promise.ONCE, settings, members=[{}]))
    ride_out_kills(bed, loads)
