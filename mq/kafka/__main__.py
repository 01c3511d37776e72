"""Runs a Kafka listener. The supervisor starts it."""

import sys

from mq.process.child import pin_loop, start_child
from mq.process.supervision import KafkaSpec

if __name__ == "__main__":
    # kio imports hypothesis wherever that is installed, which doubles the time to start.
    sys.modules["hypothesis"] = None  # type: ignore[assignment]
    from mq.kafka.process import KafkaProcess

    spec = start_child(KafkaSpec, lambda _: "kafka")
    process = KafkaProcess(spec)
    pin_loop(spec.loop_cpus)
    process.run()
