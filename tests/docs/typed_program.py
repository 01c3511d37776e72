"""A user's program, for mypy alone. Under --strict an ignore that is not needed is an error."""

import json
from datetime import UTC, datetime, timedelta
from typing import assert_type

import mq
from mq.testing import Cluster


def blocking(cluster: Cluster) -> None:
    with mq.Admin(cluster.servers) as admin:
        admin.create_topic("orders", partitions=6, config={"retention.ms": "1d"})
        assert_type(admin.describe_topic("orders").partitions[0].leader, int | None)
        admin.create_topic("orders", partitions="6")  # type: ignore[arg-type]
    with (
        mq.Producer(serializer=json.dumps, transactional_id="one") as producer,
        mq.Consumer(topics="orders", group="billing", commit="manual") as consumer,
    ):
        assert_type(consumer.poll(), list[mq.Record])
        for record in consumer:
            with producer.transaction(consumer):
                assert_type(producer.send("out", record.json(), record.key).result(), mq.Receipt)
        consumer.seek("orders", 0, "start")  # type: ignore[arg-type]


def serializers() -> None:
    def encode(amounts: list[float]) -> str:
        return repr(amounts)

    def encode_key(number: int) -> bytes:
        return number.to_bytes(8)

    typed = mq.Producer(serializer=encode, key_serializer=encode_key, timeout=timedelta(minutes=1))
    assert_type(typed, mq.Producer[int, list[float]])
    typed.send("orders", [1.5], 17, timestamp=datetime.now(UTC))
    typed.send_many("orders", [[1.5], None], [17, None])
    typed.send("orders", "paid")  # type: ignore[arg-type]
    typed.send("orders", [1.5], b"17")  # type: ignore[arg-type]
    plain: mq.Producer = mq.Producer()
    plain.send("orders", bytearray(1), "key")
    mq.Producer().send("orders", b"", 17)  # type: ignore[arg-type]
    assert_type(
        mq.aio.Producer(serializer=encode, key_serializer=encode_key),
        mq.aio.Producer[int, list[float]],
    )


async def asynchronous() -> None:
    async def handle(record: mq.Record) -> None: ...

    async with mq.aio.Admin() as admin:
        assert_type(await admin.list_topics(), list[str])
    async with mq.aio.Producer() as producer, mq.aio.Consumer(topics="orders") as consumer:
        async for record in consumer:
            async with producer.transaction(consumer):
                assert_type(await (await producer.send("out", record.value)), mq.Receipt)
        async for records in consumer.batches():
            assert_type(records, list[mq.Record])
        await consumer.run(handle, transient=(ConnectionError, mq.Unavailable))
        consumer.commit()  # type: ignore[unused-coroutine]
    mq.Prodcer()  # type: ignore[attr-defined]


def to_number(data: bytes) -> int:
    return int(data)


async def deserializing() -> None:
    def bill(record: mq.Record[str, int]) -> None: ...
    def store(record: mq.Record) -> None: ...

    with mq.Consumer(topics="t", deserializer=to_number, key_deserializer=bytes.decode) as typed:
        assert_type(typed, mq.Consumer[str, int])
        assert_type(typed.poll(), list[mq.Record[str, int]])
        assert_type(next(typed).value, int | None)
        assert_type(next(typed.batches())[0].raw.value, bytes | None)
        typed.run(bill)
        typed.run(store)  # type: ignore[arg-type]
        mq.Producer().transaction(typed)
    async for record in mq.aio.Consumer(pattern="t.*", deserializer=to_number):
        assert_type(record, mq.Record[bytes, int])
    bill(mq.Record("t", key="k", value=7))
