import mq.aio


async def test_asyncio_clients_move_to_rings_in_order(cluster, new_topic):
    name, values = new_topic(), [number.to_bytes(4) * 250 for number in range(20_000)]
    async with mq.aio.Producer(cluster.servers, transport="auto") as producer:
        for value in values:
            await producer.send(name, value)
    async with mq.aio.Consumer(cluster.servers, name, until="end", transport="auto") as consumer:
        assert [record.value async for record in consumer] == values
    assert producer.transports() == consumer.transports() == {"shm"}
