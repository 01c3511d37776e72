"""Topics that are asked for while only a part of a new cluster has joined."""

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic

import mq
from mq.node import load_config
from mq.testing import Cluster
from tests.waiting import eventually


class FirstNodeOnly(Cluster):
    ids = (1,)


def shapes(admin):
    topics = admin.describe_cluster().topics
    return {t.name: {(len(p.isr), p.min_isr) for p in t.partitions} for t in topics}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("node_id = 1", False),
        ('store = "sqlite:mq-data/meta.db"\ndata_dir = "mq-data"', False),
        ('store = "sqlite:shared.db"\ndata_dir = "mq-data"', True),
        ('store = "etcd://a"', True),
        ('store = "etcd://a"\nstandalone = true', False),
    ],
)
def test_a_node_on_a_store_that_can_be_shared_expects_others_unless_it_is_standalone(
    tmp_path, text, expected
):
    (tmp_path / "mq.toml").write_text(text)
    assert load_config(tmp_path / "mq.toml", {}).expects_peers == expected


def test_topics_wait_for_a_second_node_and_fill_up_when_the_third_joins():
    with FirstNodeOnly(3, kafka=True) as cluster:
        first = cluster.address(1)
        kafka = AdminClient({"bootstrap.servers": cluster.kafka_address(1)})
        with mq.Admin(first) as admin:
            admin.create_topic("single", replicas=1)
            asked = kafka.create_topics([NewTopic("by-kafka", 2)], operation_timeout=3)
            with mq.Admin(first, timeout=3) as hasty, pytest.raises(mq.Unavailable, match="Only"):
                hasty.create_topic("orders", 2)
            with pytest.raises(KafkaException, match="Only node 1 has joined"):
                asked["by-kafka"].result()

            asked = kafka.create_topics([NewTopic("by-kafka", 2)])
            cluster.start(2)
            asked["by-kafka"].result()
            admin.create_topic("orders", 2)
            admin.seek_group("billing", "earliest", "orders")
            made = ("orders", "by-kafka", "__offsets")
            eventually(lambda: shapes(admin) == {"single": {(1, 1)}} | {n: {(2, 2)} for n in made})

            cluster.start(3)
            eventually(lambda: shapes(admin) == {"single": {(1, 1)}} | {n: {(3, 2)} for n in made})
