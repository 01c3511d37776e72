import pytest

import mq
from mq.testing import Cluster

pytestmark = pytest.mark.transport("tcp")


async def test_a_cluster_is_drained_rebalanced_and_shrunk(tmp_path):
    with Cluster(2, directory=tmp_path) as cluster:
        async with mq.aio.Admin(cluster.servers) as admin:
            assert await admin.drain_node(2) == []
            await admin.create_topic("t", 2, 1)
            assert await admin.undrain_node(2) == []
            async with mq.aio.Producer(cluster.servers) as producer:
                for number in range(8):
                    await (await producer.send("t", bytes(100_000), partition=number % 2))

            assert len(await admin.set_replicas("t", 2, throttle=1)) == 2
            with pytest.raises(mq.TimedOut, match="still moving"):
                await admin.wait_for_moves(0)
            assert (await admin.cancel_plan()).state == "cancelled"
            assert await admin.cancel_plan() is None

            (move,) = await admin.rebalance(throttle=1)
            assert (move.replicas, move.target) == ((1,), (2,))
            assert (await admin.describe_moves()).plan.throttle == 1
            await admin.throttle_moves(None)
            assert (await admin.wait_for_moves(60)).plan.moves_done == 1

            (back,) = await admin.remove_nodes(2, dry_run=True)
            assert (back.partition, back.target) == (move.partition, (1,))
