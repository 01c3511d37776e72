"""Decides when faults strike and where, and ends them."""

from mq.protocol.replication import ProposeIsr
from tests.simulation.faults import SPARED
from tests.simulation.moments import Blow, Moment, Role
from tests.simulation.network import Block, Traffic

_MAX_FAULTS = 40
_PROGRAM_AIM = 0.3  # Programs have many more moments than partitions.
_TAKEOVER_SECONDS = 6.0


class Nemesis:
    def __init__(self, world, mix):
        self.world = world
        self.random = world.random
        self.calm_at = 0.0
        """Until then a fault that has ended may still fail a send."""

        self._mix = mix
        self._faults_left = 0
        self._endings = {}
        self._healed = False
        self._proposals = set()
        self._striking = self._concerned_program = None

    def start(self):
        self._faults_left = _MAX_FAULTS
        self._await_random_moment()

    def heal(self):
        """End every fault at once."""
        self.world.clock.note("nemesis", "the faults stop")
        self._faults_left, self._healed = 0, True
        self.world.network.heal()
        for key in list(self._endings):
            self._end(key)

    def promote(self, partition, node_id):
        """Make a replica lead, by stopping the others that may. No byte is destroyed."""
        self.heal()
        self._healed = False
        node = self.world.nodes[node_id]
        self.world.network.add(
            Block(tuple(self.others(node)), (node_id,), Traffic.REPLICATION, holds=False)
        )
        for other in partition.replicas:
            if other != node_id:
                self.world.nodes[other].kill_plane()
                self.later(self.world.nodes[other].start, seconds=_TAKEOVER_SECONDS)
        self.world.faults_end_at = self.world.clock.now + _TAKEOVER_SECONDS

    # The moments.

    def stored(self, old, new):
        if new.leader is None and old.leader is not None:
            self._seize(Moment.LEADERLESS, new, old.leader)
        elif new.leader is not None and new.leader_epoch > old.leader_epoch:
            self._seize(Moment.ELECTED, new, new.leader)
        if len(new.isr) < new.min_isr <= len(old.isr) and new.leader is not None:
            self._seize(Moment.BELOW_MINIMUM, new, new.leader)

    def reported(self, report, node):
        if (
            isinstance(report, ProposeIsr)
            and (report.partition, report.version) not in self._proposals
        ):
            self._proposals.add((report.partition, report.version))
            partition = self.world.watcher.view.partitions[report.partition]
            leaving = [other for other in partition.isr if other not in report.isr]
            moment = Moment.JOINING if report.joining else Moment.LEAVING
            self._seize(moment, partition, node.id, list(report.joining or leaving))

    def reached(self, moment, program):
        """For a program to call. Any partition may be the one concerned."""
        if self._faults_left > 0:
            partition = self.some_partition()
            leader = partition.leader or partition.replicas[0]
            self._seize(moment, partition, leader, program=program)

    # For faults.

    def others(self, node):
        return [node_id for node_id in self.world.nodes if node_id != node.id]

    def some_partition(self):
        return self.random.choice(list(self.world.watcher.view.partitions.values()))

    def some_program(self):
        """The one whose moment this is, or else any that is running, if there is one."""
        concerned = self._concerned_program
        running = [program for job in self.world.jobs for program in job.running]
        programs = [program for program in running if concerned in (None, program)]
        if not programs:
            return None
        program = self.random.choice(programs)
        program.note("is hit")
        return program

    def duration(self):
        """From a blink to longer than any timeout of the cluster's."""
        if self._striking and self._striking.lasts_seconds:
            return self._striking.lasts_seconds
        return self.random.choice((0.1, 0.8, 2.0, 4.0)) * self.random.uniform(0.3, 1.0)

    def later(self, ending, *arguments, seconds=None):
        """Run what ends a fault after a while, or when all faults stop."""
        key = next(self.world.serial_numbers)
        self._endings[key] = ending, arguments
        self.world.clock.after(0 if self._healed else seconds or self.duration(), self._end, key)

    def block(self, sources, targets, traffic, *, holds, seconds=None):
        block = Block(tuple(sources), tuple(targets), traffic, holds)
        seconds = seconds or self.duration()
        self.world.clock.note("network", "for %.3f s: %s", seconds, block)
        self.world.network.add(block)
        self.later(self.world.network.lift, block, seconds=seconds)

    def cut(self, side, other_side, traffic):
        """In one direction or in both."""
        out, back = (side, other_side), (other_side, side)
        holds, seconds = self.random.random() < 0.5, self.duration()
        for sources, targets in self.random.choice(([out], [back], [out, back], [out, back])):
            self.block(sources, targets, traffic, holds=holds, seconds=seconds)

    def _end(self, key):
        if key in self._endings:
            ending, arguments = self._endings.pop(key)
            ending(*arguments)

    def _await_random_moment(self):
        gap = self.random.expovariate(1 / self._mix.gap_seconds)
        self.world.clock.after(gap, self._at_random_moment)

    def _at_random_moment(self):
        if self._faults_left > 0:
            partition = self.some_partition()
            self._seize(Moment.RANDOM, partition, partition.leader or partition.replicas[0])
            self._await_random_moment()

    def _seize(self, moment, partition, leader, concerned=(), program=None):
        if self._faults_left <= 0:
            return
        random, mix = self.random, self._mix
        others = concerned or [node_id for node_id in partition.replicas if node_id != leader]
        cast = {
            Role.LEADER: leader,
            Role.OTHER: random.choice(others or [leader]),
            Role.COORDINATOR: self.world.watcher.view.coordinator,
        }
        blows = [
            blow
            for ambush in mix.ambushes
            if ambush.moment is moment and random.random() < ambush.chance
            for blow in ambush.blows
        ]
        aim = mix.aim if program is None else mix.aim * _PROGRAM_AIM
        if mix.weights and (moment is Moment.RANDOM or random.random() < aim):
            (fault,) = random.choices(list(mix.weights), list(mix.weights.values()))
            (role,) = random.choices(list(Role), (4, 4, 1))
            delay = self.world.shape.latency_seconds * random.choice((0, 2, 5, 20))
            blows.append(Blow(fault, role, delay))
        for blow in blows:
            delay = blow.within_seconds * random.uniform(0.5, 1.0)
            node = self.world.nodes[cast[blow.role]]
            self.world.clock.after(delay, self._strike, blow, node, moment, program)
            self.world.clock.after(delay / 2, random.choice(self.world.workloads).hurry)

    def _strike(self, blow, node, moment, program):
        if self._faults_left <= 0:
            return
        world, fault = self.world, blow.fault
        world.clock.note("nemesis", "%s on %s (%s)", fault.__name__, node, moment.value)
        self._striking, self._concerned_program = blow, program
        outcome = fault(self, node)
        self._striking = self._concerned_program = None
        if outcome is SPARED:
            world.clock.note("nemesis", "spares it")
            return
        self._faults_left -= 1
        world.coverage["faults"] += 1
        world.coverage["faults at dangerous moments"] += moment is not Moment.RANDOM
        world.coverage[f"fault: {fault.__name__}"] += 1
