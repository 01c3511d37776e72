import pytest

from tests.log.rig import Rig


@pytest.fixture(params=["real", "simulated"])
def rig(request, tmp_path):
    """An open log, once on each kind of disk."""
    rig = Rig(tmp_path if request.param == "real" else None)
    rig.open()
    yield rig
    rig.storage.close()
    if rig.is_real:
        rig.threads.close()


@pytest.fixture
def sim():
    """An open log on the simulated disk."""
    rig = Rig()
    rig.open()
    return rig
