"""Running out of file descriptors, at any step, harms no log."""

import errno

import pytest

from mq.log import Log, OutOfFiles, formats
from tests.log.rig import Rig


class Shortage:
    """From the `first`th call that takes a descriptor, `length` of them fail."""

    def __init__(self, disk, first, length):
        self._failing = range(first, first + length)
        self.calls = 0
        for name in ("open", "sync_folder", "names"):
            setattr(disk, name, self._limited(getattr(disk, name)))

    def _limited(self, call):
        def limited(*arguments, **options):
            self.calls += 1
            if self.calls in self._failing:
                raise OSError(errno.EMFILE, "Too many open files")
            return call(*arguments, **options)

        return limited

    def end(self):
        self._failing = ()


def retried(rig, action):
    for _ in range(20):
        try:
            return action()
        except OutOfFiles:
            rig.tick()
    raise AssertionError("the shortage does not pass")


def open_log(rig):
    if not isinstance(finished := rig.try_open(), Log):
        raise finished
    rig.log = finished


@pytest.mark.parametrize("length", [1, 3])
def test_a_shortage_at_any_step_only_delays(length):
    first = 0
    while True:
        first += 1
        rig = Rig(max_open_files=1)
        shortage = Shortage(rig.disk, first, length)
        retried(rig, lambda rig=rig: open_log(rig))
        values = []
        for epoch in range(4):
            values += retried(rig, lambda rig=rig, epoch=epoch: rig.fill(1, 30_000, epoch))
            rig.log.sync()
            rig.tick(2000)
        assert retried(rig, rig.values) == values
        shortage.end()
        for _ in range(3):
            rig.tick(4000)
        assert (rig.failures, rig.log.synced_offset) == ([], 4)
        calls = shortage.calls
        rig.crash()
        assert rig.values() == values
        if calls < first:
            break
    assert first > 20


@pytest.mark.parametrize("replicas", [(1,), (1, 2)])
def test_the_recovery_point_is_written_all_the_same_and_a_lone_replica_waits_for_that(replicas):
    rig = Rig()
    log = rig.open(replicas=replicas, flush_messages=1)
    rig.append(b"first")
    rig.tick()
    shortage = Shortage(rig.disk, 1, 1000)
    rig.append(b"second")
    rig.tick()
    assert log.synced_offset == len(replicas)
    shortage.end()
    rig.tick()
    assert formats.read_recovery_point(rig.disk, rig.folder).offset == log.synced_offset == 2
