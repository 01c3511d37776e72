"""Replicas that compact on their own, and still agree."""

from mq.protocol.errors import MissingKey
from mq.protocol.replication import ReplicaFetch, encode_replica_fetch
from mq.records import RecordCursor
from tests.log.rig import in_transaction, marker
from tests.replica.stage import Stage

FILLER = b"filler"


def compacted():
    return Stage(
        cleanup_policy="compact",
        segment_bytes=2000,
        delete_retention_ms=0,
        min_cleanable_dirty_ratio=0,
    )


def put(stage, key, value, **options):
    return stage.produce(stage.state.leader, value, keys=[key], **options).result


def clean(stage):
    put(stage, FILLER, bytes(2000))
    stage.wait(4)


def held(shard):
    """All that the replica's files hold, aborted or not."""
    batches = b"".join(map(shard.disk.contents, shard.segment_files()))
    return [(r.key, r.value) for r in RecordCursor(batches, "orders", 0, 0) if r.key != FILLER]


def send_away(stage, node_id):
    stage.cut_off = {node_id}
    stage.decide(isr=tuple(n for n in stage.shards if n != node_id))


def test_a_record_without_a_key_is_refused():
    assert isinstance(compacted().produce(1, b"v").result, MissingKey)


def test_a_returning_replica_revives_no_deleted_key():
    stage = compacted()
    put(stage, b"k", b"v")
    clean(stage)
    send_away(stage, 3)
    put(stage, b"k", None)
    clean(stage)
    stage.elect(2)
    clean(stage)
    assert held(stage[1]) == held(stage[2]) == [(b"k", None)]

    stage.heal()
    stage.wait(4)
    assert held(stage[1]) == held(stage[2]) == held(stage[3]) == []


def test_a_returning_replica_revives_no_aborted_record():
    stage = compacted()
    stage.add_partition(1, producer_id=5)
    put(stage, b"k", b"aborted", **in_transaction(5))
    send_away(stage, 3)
    stage.coordinator_produce(1, marker(5, 0, commit=False))
    clean(stage)
    clean(stage)
    stage.heal()
    stage.wait(4)
    assert held(stage[3]) == []
    assert stage[3].log.stable_offset == stage[1].log.end_offset


def test_a_replica_that_is_copied_afresh_holds_tombstones_back_again():
    stage = compacted()
    put(stage, b"k", b"v")
    clean(stage)
    assert stage[1].log.cleaned_by_all == 1
    stage.decide(isr=(1, 2))
    stage[3].disk.wipe()
    stage[3].boot()
    stage.decide()
    assert stage[1].log.cleaned_by_all == 0


def test_a_follower_that_copies_across_gaps_can_lead_and_knows_a_retry():
    stage = compacted()
    put(stage, b"k", b"first")
    send_away(stage, 3)
    put(stage, b"k", b"second")
    numbers = {"producer_id": 5, "producer_epoch": 0, "base_sequence": 0}
    offset = put(stage, b"k", b"third", **numbers)
    stage.elect(2)
    for _ in range(30):
        put(stage, b"k", b"last" * 50)
    clean(stage)
    stage.heal()

    stage.elect(3, isr=(1, 2, 3))
    assert put(stage, b"k", b"third", **numbers) == offset
    assert [stage[3].log.end_of_epoch(n) for n in (0, 1)] == [(0, 3), (1, 34)]
    clean(stage)
    assert stage.fetch(3, offset=5).result[0] == b"last" * 50
    assert held(stage[3]) == held(stage[1]) == [(b"k", b"last" * 50)]


def test_after_an_unclean_election_a_follower_gets_back_what_the_lost_records_displaced():
    stage = compacted()
    put(stage, b"other", b"v")
    put(stage, b"k", b"old")
    put(stage, b"last", b"v")
    send_away(stage, 3)
    put(stage, b"k", b"lost")
    clean(stage)
    stage.elect(3, isr=(3,), min_isr=1)
    stage.heal()
    assert held(stage[1]) == held(stage[3])
    assert (b"k", b"old") in held(stage[1])


def test_a_follower_whose_compaction_meets_damage_is_patched_and_compacts_on():
    stage = compacted()
    put(stage, b"k", b"v" * 100)
    stage[2].disk.flip_bit(stage[2].segment_files()[0], position=100)
    clean(stage)
    stage.wait(3)
    assert stage[2].log.cleaned_offset == stage[1].log.cleaned_offset > 0
    assert held(stage[2]) == held(stage[1])


def test_an_idle_compacted_partition_is_not_mentioned_in_replica_fetches(monkeypatch):
    stage = compacted()
    put(stage, b"k", None)
    clean(stage)
    sizes, peer_request = set(), stage[1].host.peer_request
    monkeypatch.setattr(
        stage[1].host, "peer_request", lambda *a: (sizes.add(len(a[1])), peer_request(*a))
    )
    steps = stage[1].disk.steps
    stage.wait(5)
    assert sizes == {len(encode_replica_fetch(ReplicaFetch(stage[2].id, 0, 0, 0, b"")))}
    assert stage[1].disk.steps == steps
