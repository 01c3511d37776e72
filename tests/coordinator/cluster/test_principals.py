import pytest

from mq import InvalidConfig
from mq.coordinator.cluster import principals
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.state import ClusterState
from mq.protocol.acls import AddRules, RemoveRules, RevokeCertificates
from mq.protocol.metadata import MetadataDelta
from mq.protocol.principals import Rule

RULES = (Rule("read", "cluster"),)


def decide(state, request):
    principals.decide(draft := Draft(state, timestamp_ms=1000), request)
    revision = state.view.revision
    state.view.apply(
        MetadataDelta("c", revision, revision + 1, 1, 1, principals=tuple(draft.principals))
    )


def test_a_name_that_only_holds_a_revocation_is_kept_until_its_place_is_needed(monkeypatch):
    monkeypatch.setattr("mq.protocol.principals.MAX_PRINCIPALS", 3)
    state = ClusterState()
    for name, before_ms in (("newer", 20), ("older", 10)):
        decide(state, AddRules(name, RULES))
        decide(state, RevokeCertificates(name, before_ms))
        decide(state, RemoveRules(name, RULES))
    for name, kept in (("a", "a newer older"), ("b", "a b newer"), ("c", "a b c")):
        decide(state, AddRules(name, RULES))
        assert sorted(state.view.principals) == kept.split()
    with pytest.raises(InvalidConfig, match="above the limit of 3"):
        decide(state, AddRules("d", RULES))
