"""A topic that grows amid the faults, and the producers whose keys must keep their order."""

from functools import partial

from mq.client.admin.topics import add_partitions
from mq.client.producer.append import PendingRecord
from tests.history.history import tag
from tests.history.keys import Timing, check_key_order, check_order_between_producers
from tests.simulation.moments import Moment
from tests.simulation.shape import MOST_PARTITIONS, TOPIC
from tests.simulation.transactions import Writer
from tests.simulation.workloads import Producing, Workload

_KEYS = 12


def _keyed_entry(world, send, key):
    value = tag(send) + bytes(world.random.randrange(world.shape.value_bytes))
    return PendingRecord(value, b"%d" % key, b"", None, int(world.clock.time() * 1000))


class Growing(Workload):
    """An operator who adds partitions up to three times, by a whole multiple or not."""

    def __init__(self, world):
        self._world = world
        self._is_finishing = False
        for _ in range(world.random.randint(1, 3)):
            world.clock.after(world.random.uniform(0.3, 5.5), self._grow)

    def finish(self):
        self._is_finishing = True

    def anomalies(self):
        world, history = self._world, self._world.history
        topic = world.watcher.view.topics[world.watcher.view.topic_ids[TOPIC]]
        world.coverage["growths"] += len(topic.growths)
        # What retention took may come to light late, on a replica that had kept it.
        kept = set(history.final.sends)
        times = {}
        for workload in world.workloads:
            times |= workload.times if isinstance(workload, ProducingKeys) else {}
        found = []
        for reader, handled in world.handled.items():
            sends = [send for send in handled if send in kept]
            found += check_key_order(history, reader, sends)
            found += check_order_between_producers(times, reader, sends)
        return found

    def _grow(self):
        world, count = self._world, len(self._world.watcher.partitions_of(TOPIC))
        total = min(world.random.choice((count + 1, count + 2, 2 * count)), MOST_PARTITIONS)
        # `Losses` knows of no harm to a partition from before it was made.
        is_failing = any(
            n.disk.failing_syncs or n.disk.failing_writes for n in world.nodes.values()
        )
        if total > count and not (is_failing or self._is_finishing):
            world.clock.note("admin", "grows the topic to %d partitions", total)
            world.administer(add_partitions, TOPIC, total)
            for workload in world.workloads:
                workload.hurry()
            world.nemesis.reached(Moment.ASKED_TO_GROW, None)


class ProducingKeys(Producing):
    def __init__(self, world):
        self.times = {}
        super().__init__(world)

    def _resolved(self, send, must_succeed, delivery):
        if send in self.times and not delivery.exception():
            self.times[send] = self.times[send]._replace(acknowledged_at=self._world.clock.now)
        super()._resolved(send, must_succeed, delivery)

    def _next_entry(self, partition):
        if self._last_task is not None:  # It shows that each of the first partitions works.
            return super()._next_entry(partition)
        key = self._world.random.randint(1, _KEYS)
        send = self._sends.invoke(key)
        self.times[send] = Timing(key, self._world.clock.now)
        return send, _keyed_entry(self._world, send, key)


class ProducingWatchfully(ProducingKeys):
    """It hears of a growth before any leader has refused it, and so before other producers do."""

    def hurry(self):
        self._client.call(self._client.session.metadata.request_update)
        super().hurry()


class KeyedScribe(Writer):
    """For `Transacting`: its transactions write to the topic that grows."""

    def __init__(self, transactions, job):
        super().__init__(job, job.world.history.add_producer(), transactions)

    def work(self):
        random = self.world.random
        keys = [random.randint(1, _KEYS) for _ in range(random.randint(1, 6))]
        writes = [partial(self._write_key, key) for key in keys]
        yield from self.transact(writes, aborts=random.random() < 0.25)
        yield from self.sleep(0.1)

    def _write_key(self, key, send):
        self.sends.keys[-1] = key
        return TOPIC, _keyed_entry(self.world, send, key)
