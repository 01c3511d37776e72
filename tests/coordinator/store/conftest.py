import pytest

from tests.etcd import Etcd


@pytest.fixture(scope="session")
def one_member(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as running:
        yield running


@pytest.fixture
def patient(monkeypatch):
    """For tests that are not about timeouts: on a busy machine one sync can take seconds."""
    monkeypatch.setattr("mq.coordinator.store.gateway.TIMEOUT_SECONDS", 30.0)


@pytest.fixture
def etcd(one_member, patient):
    return one_member
