"""Runs for a cluster whose rules a test has patched out. Only the clients' history can fail them.

The watcher's invariants come close to restating the rules, so here they prove nothing. They only
tell the nemesis which replica to make the leader, for the loss to reach the clients.
"""

from tests.history.checker import Kind
from tests.simulation.runs import contained
from tests.simulation.world import World

# A run that does not converge ends with reads missing, which causes none of these.
_HARM = (
    *(Kind.LOST, Kind.INCONSISTENT_OFFSET, Kind.DUPLICATE),
    *(Kind.ABORTED_READ, Kind.REPEATED, Kind.REVIVED, Kind.KEY_ORDER, Kind.TWO_OWNERS),
)


class _Trial(World):
    patience_seconds = 6.0
    has_promoted = False

    def breach(self, text, partition=None, lacking=None):
        self.clock.note("watcher", "%s", text)
        if lacking is not None and not self.has_promoted:
            self.has_promoted = True
            self.clock.after(0, self.nemesis.promote, partition, lacking)

    def judge(self):
        pass


def harm_done(seed, mix_name, trace=None):
    """The records that were lost, overwritten, doubled or brought back in this run."""
    with contained(_Trial(seed, mix_name, trace)) as world:
        world.run()
    return [anomaly for anomaly in world.anomalies() if anomaly.kind in _HARM]
