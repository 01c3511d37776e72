"""A client that deletes records, and then expects never to see a lower start."""

from mq.client.net import calls
from mq.protocol.control import DeleteRecords, ListOffsets, Offsets
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from tests.simulation.client import Client
from tests.simulation.events import Violation
from tests.simulation.shape import TOPIC
from tests.simulation.workloads import REST_SECONDS, Workload

_PATIENCE_SECONDS = 2.0


class Deleting(Workload):
    def __init__(self, world):
        self._world = world
        self._client = Client(world, "deleter", world.shape.client_timeout_seconds)
        self._asked = dict.fromkeys(range(world.shape.partitions), 0)
        self._confirmed = dict(self._asked)
        self._finishing = False
        for number in self._asked:
            self._client.start(self._delete_now_and_then(number))

    def finish(self):
        self._finishing = True

    def unfinished(self):
        return self._client.unfinished()

    def inspect(self):
        """Whichever replica leads next must not bring a record back."""
        watcher = self._world.watcher
        for partition in watcher.partitions_of(TOPIC):
            for node_id in partition.isr:
                start = watcher.log_of(partition, node_id).start_offset
                self._check(partition.id.number, start, f"node {node_id}")

    def _delete_now_and_then(self, number):
        session, random = self._client.session, self._world.random
        while not self._finishing:
            try:
                yield from self._visit(number)
            except Error:
                session.metadata.request_update()
            yield from calls.sleep(session, session.now + random.uniform(0, REST_SECONDS))

    def _visit(self, number):
        session, world = self._client.session, self._world
        deadline = session.now + _PATIENCE_SECONDS
        topic = yield from calls.find_topic(session, TOPIC, deadline)
        if (leader := session.metadata.leader(topic, number)) is None:
            return
        partition = PartitionId(topic.id, number)

        def ask(request):
            (result,) = yield from calls.ask(session, leader.shard, request, deadline, lambda: True)
            return result

        offsets = yield from ask(ListOffsets((partition,)))
        if not isinstance(offsets, Offsets):
            return
        # A leader that has yet to hear that it was replaced knows of no later deletion.
        if leader.epoch == world.watcher.view.partitions[partition].leader_epoch:
            self._check(number, offsets.start, "the leader")
        if world.random.random() < 0.5:
            below = world.random.randint(offsets.start, offsets.end)
            self._asked[number] = max(self._asked[number], below)
            if isinstance((yield from ask(DeleteRecords(((partition, below),)))), int):
                world.coverage["deletions confirmed"] += below > self._confirmed[number]
                self._confirmed[number] = max(self._confirmed[number], below)

    def _check(self, number, start, whose):
        least, most = self._confirmed[number], self._asked[number]
        if not least <= start <= most:
            text = f"{whose} starts partition {number} at {start}, not within {least} to {most}"
            raise Violation(text)
