"""Consumer groups that read the plain topic, with members that come and go."""

from functools import partial

from mq.client.consumer.calls import ConsumerCalls, RebalanceCallbacks
from mq.client.consumer.fetcher import Fetcher, FetchSettings
from mq.client.consumer.group.core import GroupConsumerCore
from mq.client.consumer.group.membership import GroupSettings
from mq.coordinator.internal_topics.creation import OFFSETS
from mq.protocol.errors import Fenced, PartitionsLost
from tests.history.groups import Member, Moment, check_group
from tests.simulation import moments
from tests.simulation.programs import Job, Program
from tests.simulation.shape import TOPIC
from tests.simulation.workloads import OUTAGES, REST_SECONDS, Workload

_DAWDLING_SECONDS = 30.0
"""From then on members work at once, or a long backlog would pass for a cluster that is stuck."""


class _Machine:
    """Where some of a job's programs run. Each of them can tell that another has ended."""

    def __init__(self, program):
        self._program = program

    def own_mark(self):
        return str(self._program.job.programs.index(self._program))

    def has_ended(self, mark):
        return bool(mark) and not self._program.job.programs[int(mark)].is_running


class Consumer:
    """A program's consumer in a group. Its methods are steps of the program's `main`."""

    def __init__(self, program, group, commit, callbacks, instance_id=None):
        world = program.world
        self.client = program.add_client()
        self.is_waiting = False
        """It has done all that it was given, and asks for more."""

        settings = GroupSettings(
            group,
            (TOPIC,),
            lambda: program.name,
            commit=commit,
            commit_interval=world.random.choice((0.2, 1.0)),
            instance_id=instance_id,
            session_timeout=world.shape.session_seconds,
            max_poll_interval=world.random.choice((1.0, 300.0, 300.0)),
            processes=_Machine(program) if instance_id and world.random.random() < 0.5 else None,
        )
        self._program = program
        self._fetcher = Fetcher(self.client.session, FetchSettings())
        self.core = GroupConsumerCore(self.client.session, self._fetcher, settings)
        self._calls = ConsumerCalls(self.core, callbacks)

    def poll(self, most):
        return self._wait(self._calls.poll(None, most))

    def cursor(self):
        return self._wait(self._calls.cursor())

    def close(self):
        return self._follow(self._calls.close(finished=True, quietly=True))

    def stop(self):
        self.core.stop()
        self.client.wake_by(self.client.clock.now)

    def has_reached(self, number, offset):
        partition = self._fetcher.partitions.get((TOPIC, number))
        is_located = partition is not None and partition.offset is not None
        return (
            self.is_waiting
            and is_located
            and self.core.member.is_session_valid
            and partition.position >= offset
        )

    def _wait(self, script):
        self.is_waiting = True
        try:
            return (yield from self._follow(script))
        finally:
            self.is_waiting = False

    def _follow(self, script):
        return self._program.follow(script, lambda operation: (self.client, operation))


def lag_of(world, group, jobs):
    """A partition whose end the consumers of these jobs have not reached, if there is one."""
    consumers = [program.consumer for job in jobs for program in job.running]
    for partition in world.watcher.partitions_of(TOPIC):
        end = len(world.watcher.committed[partition.id])
        if not any(consumer.has_reached(partition.id.number, end) for consumer in consumers):
            return f"group {group} has not reached offset {end} of {partition.id}"
    return None


class Grouping(Workload):
    def __init__(self, world, commit, static_share=0.3):
        self._world = world
        self._static_share = static_share
        self._commit = commit
        self._members = []
        self._jobs = [
            Job(world, f"{commit} {number}", self._make_program(number))
            for number in range(world.random.choice((2, 2, 3)))
        ]
        world.await_topic(OFFSETS)

    def unfinished(self):
        return lag_of(self._world, self._commit, self._jobs)

    def anomalies(self):
        history, coverage = self._world.history, self._world.coverage
        coverage["records handled in groups"] += sum(len(m.reads.sends) for m in self._members)
        coverage["partitions assigned"] += sum(len(m.spells) for m in self._members)
        return check_group(history, self._members, self._commit)

    def _make_program(self, number):
        is_static = self._world.random.random() < self._static_share
        instance_id = f"instance-{number}" if is_static else None
        return partial(_Handler, self._members, self._commit, instance_id)


class _Handler(Program):
    """Takes records in lists or one by one, and spends a while on some."""

    def __init__(self, members, commit, instance_id, job):
        super().__init__(job)
        self._commit = commit
        self._member = Member(self.world.history, self.name)
        members.append(self._member)
        callbacks = RebalanceCallbacks(self._assigned, self._revoked, self._lost)
        self.consumer = Consumer(self, commit, commit, callbacks, instance_id)
        self._asked_at = self.world.clock.now

    def stop(self):
        super().stop()
        self.consumer.stop()

    def main(self):
        read = self.world.random.choice((self._read_list, self._read_singly))
        while not self.is_stopping:
            try:
                self._asked_at = self.world.clock.now
                yield from read()
            except (*OUTAGES, PartitionsLost) as error:
                self.note("%r", error)
                yield from self.sleep(REST_SECONDS)
            except Fenced as error:
                self.note("%r", error)
                self.world.coverage["members fenced"] += 1
                break
        yield from self.consumer.close()

    def _read_list(self):
        yield from self._handle((yield from self.consumer.poll(self.world.random.randint(1, 8))))

    def _read_singly(self):
        for record in (yield from self.consumer.cursor()) or ():
            yield from self._handle([record])
            self._asked_at = self.world.clock.now

    def _handle(self, records):
        """The effect comes last if a skip is forbidden, and first if a repeat is."""
        moment = self._moment()
        if self._commit == "after":
            yield from self._work()
        for record in records:
            self.note("handles %d/%d", record.partition, record.offset)
            self._member.handle(record.partition, record.offset, record.value, moment)
        if self._commit == "before":
            yield from self._work()
        # Nobody repeats what a member has committed ahead, or waits once it counts as dead.
        if records and (self._commit == "after" or self.consumer.core.member.is_session_valid):
            self.world.handled[f"group {self._commit}"] += self._member.reads.sends[-len(records) :]

    def _work(self):
        (seconds,) = self.world.random.choices((0, 0.05, 1.3), (40, 20, 1))
        if seconds and self.world.clock.now < _DAWDLING_SECONDS:
            # Late in the work, so that a commit in the background has had its chance.
            yield from self.sleep(seconds)
            self.world.nemesis.reached(moments.Moment.HANDLING, self)
            yield from self.sleep(0.001)

    def _moment(self):
        return Moment(self._asked_at, self.world.clock.now)

    def _assigned(self, partitions):
        self.note("is assigned %s", sorted(partitions))
        for _, number in sorted(partitions):
            self._member.assign(number, self._moment())

    def _revoked(self, partitions):
        self.note("gives up %s", sorted(partitions))
        for _, number in partitions:
            self._member.release(number)

    def _lost(self, partitions):
        self.world.coverage["members that lost their partitions"] += 1
        self._revoked(partitions)
