"""Produce: each partition's batch goes to the shard that leads it, and one reply covers them."""

import time
from collections import OrderedDict
from collections.abc import Callable

from kio.schema.errors import ErrorCode

from mq.auth.authorizer import Rights
from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.connections.connection import Connection
from mq.kafka.error_codes import KafkaError, produce_code_of
from mq.kafka.pacing import Pacer, Steps, at_once
from mq.kafka.produce import codec
from mq.kafka.produce.codec import PartitionResult, ProduceRequest
from mq.kafka.produce.shard_queue import QueuedBatch, ShardQueue
from mq.kafka.produce.unknown_producers import UnknownProducers
from mq.protocol.errors import CorruptRecord, Error, InvalidRequest, MessageTooLarge, Unavailable
from mq.protocol.limits import MAX_BATCH_BYTES
from mq.protocol.metadata import PartitionId
from mq.protocol.produce import ProduceResult
from mq.records import BatchHeader, read_header, scan, stamp
from mq.transport.futures import spawn

_FIRST_SERVED_VERSION = 3
"""Earlier ones are listed only because older librdkafka compresses nothing without version 0."""

_ALL, _NONE, _LEADER = -1, 0, 1
_AT_MAGIC = 16

_WINDOW_BYTES = 4 << 20
"""With this much on its way to shards, a connection is not read."""

_ENTRIES_AT_ONCE = 512

_MAX_WRITERS = 1 << 16
"""The transactional producers whose newest connection is remembered."""

_SWEEP_SECONDS = 0.1
_TIMED_OUT = PartitionResult(
    ErrorCode.request_timed_out, message="The batch was not acknowledged within the timeout."
)


class _ProducerConnection:
    """What one connection has on its way to the shards."""

    def __init__(self, broker: Broker, connection: Connection) -> None:
        self.unknown_producers = UnknownProducers()
        shards = range(len(broker.spec.rings))
        self.queues = [
            ShardQueue(broker, connection, shard, self.unknown_producers) for shard in shards
        ]
        self._connection = connection
        self._bytes = 0
        self._resume: Callable[[], None] | None = None

    def count(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= _WINDOW_BYTES:
            self._resume = self._resume or self._connection.hold()
        elif resume := self._resume:
            self._resume = None
            resume()


class _PendingProduce:
    """The results of one request. Batches outside a transaction go on after a timeout."""

    __slots__ = ("_acks", "_call", "_end", "_is_encoding", "_unsettled", "layout", "results")

    def __init__(
        self, call: ApiCall, request: ProduceRequest, end: Callable[["_PendingProduce"], None]
    ):
        self._call = call
        self._acks = request.acks
        self._end = end
        self._is_encoding = False
        self._unsettled = 1
        self.layout: codec.Layout = []
        self.results: list[PartitionResult] = []

    def expect(self) -> int:
        """The number under which one more batch will be settled."""
        self._unsettled += 1
        self.results.append(_TIMED_OUT)
        return len(self.results) - 1

    def settle(self, entry: QueuedBatch, result: ProduceResult, log_start_offset: int) -> None:
        if isinstance(result, int):
            self.results[entry.number] = PartitionResult(0, result, log_start_offset)
        else:
            if isinstance(result, CorruptRecord) and scan(entry.batch).damaged:
                result = KafkaError(ErrorCode.corrupt_message, str(result))  # Worth a retry.
            self.results[entry.number] = _failure(result, log_start_offset)
        self.count_down()

    def count_down(self) -> None:
        """Once for each batch, and once when all are on their way."""
        self._unsettled -= 1
        if not self._unsettled:
            self.reply()
            self._end(self)

    def reply(self) -> None:
        call = self._call
        if call.parts is not None or self._is_encoding:
            return
        if self._acks != _NONE:
            encoding = codec.encode_response(self.layout, self.results, call.version)
            if len(self.layout) + len(self.results) <= _ENTRIES_AT_ONCE:
                call.reply(at_once(encoding))
            else:
                self._is_encoding = True
                spawn(self._reply_paced(encoding))
            return
        call.no_reply()
        # Nothing else would make the client look for the new leader.
        if failure := next((result for result in self.results if result.code), None):
            call.connection.close(f"A batch that it sent with acks=0 failed: {failure.message}")

    async def _reply_paced(self, encoding: Steps[bytes]) -> None:
        call = self._call
        try:
            call.reply(await call.pacer.run(encoding))
        except Exception as error:
            call.connection.fail(error)


class ProduceHandler:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._producers: dict[Connection, _ProducerConnection] = {}
        self._deadlines: dict[_PendingProduce, float] = {}
        self._is_sweep_scheduled = False
        self._newest: OrderedDict[tuple[int, int], float] = OrderedDict()
        """By producer id and epoch, when the newest connection that wrote for it was accepted."""

    def serve(self, call: ApiCall) -> None:
        try:
            request = at_once(codec.decode_request(call.body, call.version, _ENTRIES_AT_ONCE))
        except InvalidRequest:  # Or it only has more entries than that.
            spawn(self._serve_paced(call, call.connection.keep_body(), call.connection.hold()))
        else:
            for _ in self._enqueue(call, request, call.connection.keep_body()):
                pass

    async def _serve_paced(
        self, call: ApiCall, release_body: Callable[[], None], resume_reading: Callable[[], None]
    ) -> None:
        pacer, request = Pacer(call.connection, outlives_connection=True), None
        try:
            request = await pacer.run(codec.decode_request(call.body, call.version))
            await pacer.run(self._enqueue(call, request, release_body))
        except Exception as error:
            call.connection.fail(error)
            if request is None:
                release_body()
        finally:
            resume_reading()

    def _enqueue(
        self, call: ApiCall, request: ProduceRequest, release_body: Callable[[], None]
    ) -> Steps[None]:
        producer = self._producers.get(call.connection) or self._add_producer(call.connection)
        size, now = len(call.body), time.monotonic()

        def end(pending: _PendingProduce) -> None:
            self._deadlines.pop(pending, None)
            release_body()
            producer.count(-size)

        # Some clients ask for acks=1 by default, and their users never chose to risk records.
        waits_for_isr = request.acks == _ALL or (
            request.acks == _LEADER and not self._broker.spec.leader_acks
        )
        pending = _PendingProduce(call, request, end)
        producer.count(size)
        for name, partitions in request.topics:
            yield
            pending.layout.append((name, [number for number, _ in partitions]))
            try:
                _check_request(call.version, request.acks)
                topic_id = self._writable_topic(self._broker.rights(call), name)
            except Error as error:
                self._refuse(pending, error, len(partitions))
                continue
            for number, batch in partitions:
                yield
                partition = PartitionId(topic_id, number)
                try:
                    queue = producer.queues[self._broker.shard_leading(partition)]
                    header = _only_batch(batch)
                    if header.transactional:
                        self._fence(call.connection, header)
                except Error as error:
                    producer.unknown_producers.forget(partition)
                    self._refuse(pending, error, 1)
                    continue
                shared = waits_for_isr, request.transactional_id, call, now
                queue.add(
                    QueuedBatch(partition, batch, header, *shared, pending.settle, pending.expect())
                )
        if waits_for_isr:
            self._deadlines[pending] = now + max(request.timeout_ms / 1000, _SWEEP_SECONDS)
            self._schedule_sweep()
        pending.count_down()

    def _fence(self, connection: Connection, header: BatchHeader) -> None:
        """A batch that a newer connection has overtaken could join the next transaction."""
        writer = header.producer_id, header.producer_epoch
        if connection.accepted_at < self._newest.get(writer, connection.accepted_at):
            reason = f"Producer {header.producer_id} has since written over a newer connection."
            connection.close(reason)
            raise Unavailable(reason)
        self._newest[writer] = connection.accepted_at
        self._newest.move_to_end(writer)
        if len(self._newest) > _MAX_WRITERS:
            self._newest.popitem(last=False)

    def _refuse(self, pending: _PendingProduce, error: Error, batches: int) -> None:
        pending.results += [_failure(error)] * batches
        kind = InvalidRequest if isinstance(error, KafkaError) else type(error)
        self._broker.refusals[kind.__name__] += batches

    def _add_producer(self, connection: Connection) -> _ProducerConnection:
        producer = self._producers[connection] = _ProducerConnection(self._broker, connection)
        connection.on_close(lambda: self._producers.pop(connection))
        return producer

    def _writable_topic(self, rights: Rights, name: str) -> int:
        if rights.limited:
            rights.require("write", "topic", name)
        topic = self._broker.topic(name)
        if topic.internal:
            raise KafkaError(
                ErrorCode.invalid_topic_exception,
                f"{name} is an internal topic, which you can read but not write.",
            )
        return topic.id

    def _schedule_sweep(self) -> None:
        if self._deadlines and not self._is_sweep_scheduled:
            self._is_sweep_scheduled = True
            self._broker.loop.after(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        now, self._is_sweep_scheduled = time.monotonic(), False
        for pending in [each for each, due in self._deadlines.items() if due <= now]:
            del self._deadlines[pending]
            pending.reply()
        self._schedule_sweep()


def _check_request(version: int, acks: int) -> None:
    if version < _FIRST_SERVED_VERSION:
        raise KafkaError(
            ErrorCode.unsupported_version,
            f"Produce version {version} is older than Kafka 0.11. Upgrade the client.",
        )
    if acks not in (_ALL, _NONE, _LEADER):
        raise KafkaError(ErrorCode.invalid_required_acks, f"acks is -1, 0 or 1, not {acks}.")


def _only_batch(records: memoryview) -> BatchHeader:
    """The shard checks the rest."""
    if len(records) > MAX_BATCH_BYTES:
        raise MessageTooLarge(
            f"A batch of {len(records):,} bytes is above the limit of {MAX_BATCH_BYTES:,}. "
            "Lower batch.size."
        )
    if len(records) > _AT_MAGIC and records[_AT_MAGIC] < 2:
        raise CorruptRecord(
            "The records are in a format from before Kafka 0.11. Upgrade the client."
        )
    stamp(records, 0, 0)  # Whatever the client has put there, these are the leader's to set.
    header = read_header(records)
    if header.size != len(records):
        raise CorruptRecord(
            f"A partition's records must be exactly one batch, but they have {len(records):,} "
            f"bytes and the first batch {header.size:,}."
        )
    return header


def _failure(error: Error, log_start_offset: int = codec.NO_OFFSET) -> PartitionResult:
    return PartitionResult(produce_code_of(error), codec.NO_OFFSET, log_start_offset, str(error))
