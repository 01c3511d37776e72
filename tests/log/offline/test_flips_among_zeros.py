"""A record of zeros looks like an unwritten sector, but a flipped bit in it is no torn tail."""

import pytest

from mq.log import LogDamaged
from tests.log.rig import Rig


@pytest.mark.parametrize("position", [18, 21, 30, 1000, 3000])
def test_it_is_damage_even_if_a_power_cut_took_the_synced_file(position):
    rig = Rig()
    rig.open(flush_messages=1)
    for _ in range(3):
        rig.append(bytes(3000))
    rig.threads.drain()
    rig.disk.kill()
    rig.disk.remove(*rig.files("synced"))
    rig.disk.flip_bit(*rig.files(".log"), position)
    rig.start()
    assert isinstance(rig.try_open(), LogDamaged)
