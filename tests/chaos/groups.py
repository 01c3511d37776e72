"""The group workload: one group commits after handling and one before, each with two members."""

import signal
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from tests.chaos.bed import ETCD_HOSTS, NODE_HOSTS, peers_of
from tests.chaos.child import Child
from tests.chaos.faults import Fault
from tests.chaos.member import SESSION_SECONDS, Assigned, Handled, Released
from tests.faults.load import PATIENCE_SECONDS, Writes
from tests.faults.observing import create, paused
from tests.history.checker import check
from tests.history.groups import Member, Moment, check_group, handled
from tests.waiting import eventually

_COMMITS = ("after", "before")
_SEATS = 2
_PARTITIONS = 4


class Process(Child):
    """A member, from its start to its death. `record` is its part of the history."""

    def __init__(self, name, folder, writes, commit):
        self.record = Member(writes.history, name)
        self.latest_sends = {}  # by partition
        events, arguments = Assigned | Released | Handled, (writes.servers, writes.topic, commit)
        super().__init__(name, folder, events, "tests.chaos.member", *arguments)

    def note(self, event):
        moment = Moment(event.asked_at, event.got_at)
        if isinstance(event, Assigned):
            self.record.assign(event.partition, moment)
        elif isinstance(event, Released):
            self.record.release(event.partition)
        else:
            self.record.handle(event.partition, event.offset, event.tag, moment)
            self.latest_sends[event.partition] = self.record.reads.sends[-1]

    def has_joined(self):
        self.catch_up()
        return bool(self.record.spells)


@contextmanager
def members_ended(scene, signal_number):
    groups = scene.workloads["groups"]
    victims = groups.draw(scene.random)
    for victim in victims:
        victim.end(signal_number)
    yield
    groups.replace(victims)


def end_members(scene, signal_number):
    with members_ended(scene, signal_number):
        pass


def kill_members_and_node(scene, role):
    with members_ended(scene, signal.SIGKILL), scene.down(getattr(scene, role)):
        pass


def pause_members(scene, *, briefly):
    groups = scene.workloads["groups"]
    with paused(*(victim.process.pid for victim in groups.draw(scene.random))):
        if briefly:
            scene.linger()
        else:
            groups.flows()


def strand_coordinator(scene):
    """Only clients reach it, so it can go on answering members whom its successor expires."""
    node_id = scene.coordinator
    with scene.bed.parted([NODE_HOSTS[node_id]], [*peers_of(node_id), *ETCD_HOSTS]):
        scene.await_takeover()
        time.sleep(SESSION_SECONDS)
        scene.workloads["groups"].flows()


class Groups(Writes):
    faults = (
        Fault("kill-members", partial(end_members, signal_number=signal.SIGKILL)),
        Fault("restart-members", partial(end_members, signal_number=signal.SIGTERM)),
        Fault("pause-members", partial(pause_members, briefly=False)),
        Fault("pause-members-briefly", partial(pause_members, briefly=True)),
        Fault("kill-members-and-leader", partial(kill_members_and_node, role="leader")),
        Fault("kill-members-and-coordinator", partial(kill_members_and_node, role="coordinator")),
        Fault("strand-coordinator", strand_coordinator, needs_namespaces=True),
    )

    def __init__(self, bed):
        topic = create(bed.cluster, "jobs", partitions=_PARTITIONS)
        super().__init__(bed.cluster.servers, topic, burst=_PARTITIONS, pause=0.2)
        self._folder = bed.folder
        self._ever = {commit: [] for commit in _COMMITS}
        self._present = {commit: [] for commit in _COMMITS}
        self._cleanup = ExitStack()

    def __enter__(self):
        self.replace([])
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._cleanup.close()

    def draw(self, random):
        """One member of each group, once it has been assigned something."""
        victims = [random.choice(members) for members in self._present.values()]
        for victim in victims:
            eventually(victim.has_joined, PATIENCE_SECONDS)
        return victims

    def replace(self, ended):
        for commit, members in self._present.items():
            members[:] = [member for member in members if member not in ended]
            while len(members) < _SEATS:
                name = f"member-{commit}-{len(self._ever[commit])}"
                members.append(member := Process(name, self._folder, self, commit))
                self._ever[commit].append(member)
                self._cleanup.callback(member.end, signal.SIGKILL)

    def flows(self):
        """Wait until each group has handled a record sent from now on, from every partition."""
        first = len(self.sends.outcomes)

        def fresh(members):
            for member in members:
                member.follow()
                yield from (p for p, send in member.latest_sends.items() if send >= first)

        for members in self._present.values():
            eventually(lambda members=members: self._covers(fresh(members)), PATIENCE_SECONDS)

    def stop(self):
        super().stop()
        self.read_into(self.history.final)
        final = self.history.final
        last_sends = dict(zip(final.partitions, final.sends, strict=True)).items()

        def has_reached_the_end():
            for member in self._present["after"]:
                member.catch_up()
            reached = (member.latest_sends.items() for member in self._ever["after"])
            return not set(last_sends).difference(*reached)

        eventually(has_reached_the_end, PATIENCE_SECONDS)
        for members in self._present.values():
            for member in members:
                eventually(member.has_joined, PATIENCE_SECONDS)
                member.end(signal.SIGTERM)

    def anomalies(self):
        found = check(self.history)
        for commit in _COMMITS:
            anomalies = check_group(self.history, self._records(commit), commit)
            found += [f"{anomaly}, with commit={commit}" for anomaly in anomalies]
        return found

    def summary(self):
        total = len(self.history.final.offsets)
        after, before = (list(handled(self._records(commit))) for commit in _COMMITS)
        repeated, skipped = len(after) - len(set(after)), total - len(set(before))
        return (
            f"{total:,} records; as each may, commit=after repeated {repeated:,} "
            f"and commit=before skipped {skipped:,}"
        )

    def _records(self, commit):
        return [member.record for member in self._ever[commit]]
