"""Produce: each partition's batch goes to the shard that leads it, and one reply covers them.

The broker says who may write to a topic and which shard leads a partition. What it has allowed is
remembered until the view changes, and whatever it refuses is asked again each time.
"""

cimport cython
from libc.stdint cimport uint64_t

from mq.kafka.call cimport ApiCall
from mq.kafka.connections.connection cimport Connection
from mq.kafka.produce.codec cimport PartitionRecords, ProduceRequest, TopicRecords
from mq.kafka.produce.pending cimport (
    ACKS_ALL,
    ACKS_LEADER,
    ACKS_NONE,
    NO_OFFSET,
    PendingProduce,
    Timeouts,
    Window,
)
from mq.kafka.produce.shard_queue cimport DueQueues, QueuedBatch, ShardQueue
from mq.records cimport layout
from mq.records.batch cimport BatchHeader, header_at
from mq.transport.loop cimport Loop

from collections import OrderedDict
from functools import partial

from kio.schema.errors import ErrorCode

from mq.kafka.error_codes import KafkaError, produce_code_of
from mq.kafka.pacing import Pacer
from mq.kafka.produce.retries import RetryingQueue
from mq.kafka.produce.unknown_producers import UnknownProducers
from mq.protocol import limits
from mq.protocol.errors import CorruptRecord, Error, InvalidRequest, MessageTooLarge, Unavailable
from mq.protocol.metadata import PartitionId
from mq.transport.futures import spawn

cdef enum:
    # Earlier ones are listed only because older librdkafka compresses nothing without version 0.
    FIRST_SERVED_VERSION = 3

    ENTRIES_AT_ONCE = 512

    # The transactional producers whose newest connection is remembered.
    MAX_WRITERS = 1 << 16

cdef Py_ssize_t MAX_BATCH_BYTES = limits.MAX_BATCH_BYTES


@cython.final
cdef class _WritableTopic:
    cdef uint64_t id
    cdef str name
    cdef dict led  # By number, a `_LedPartition` for those that have been written to.


@cython.final
cdef class _LedPartition:
    cdef object id
    cdef Py_ssize_t shard


@cython.final
cdef class _ProducerConnection:
    cdef Window window
    cdef object unknown_producers
    cdef list queues  # By shard, once it is used.
    cdef dict topics  # The handler's `_WritableTopic`s for its rights, by name.


@cython.final
@cython.freelist(8)
@cython.no_gc
cdef class _Dispatch:
    """How far a request's batches have been queued."""

    cdef PendingProduce pending
    cdef _ProducerConnection producer
    cdef Py_ssize_t topic_index, partition_index


@cython.final
cdef class ProduceHandler:
    cdef object _broker
    cdef Loop _loop
    cdef bint _has_leader_acks
    cdef Timeouts _timeouts
    cdef DueQueues _due
    cdef dict _producers
    cdef dict _writable  # By `Rights`, the `_WritableTopic`s by name.

    # By producer id and epoch, when the newest connection that wrote for it was accepted.
    cdef object _newest

    def __init__(self, broker):
        self._broker = broker
        self._loop = broker.loop
        self._has_leader_acks = broker.spec.leader_acks
        self._timeouts = Timeouts(broker.loop)
        self._due = DueQueues(broker.loop, broker.shards)
        self._producers = {}
        self._writable = {}
        self._newest = OrderedDict()
        broker.on_change(self._forget_topics)

    def serve(self, ApiCall call not None):
        cdef ProduceRequest request = ProduceRequest.__new__(ProduceRequest)
        request.open(call.read_body(), call.version)
        cdef bint is_short = request.decode(ENTRIES_AT_ONCE)
        cdef _Dispatch dispatch = _Dispatch.__new__(_Dispatch)
        dispatch.producer = self._producers.get(call.connection) or self._add(call.connection)
        cdef PendingProduce pending = PendingProduce.__new__(PendingProduce)
        dispatch.pending = pending
        pending.begin(call, request, dispatch.producer.window)
        pending.arrived_at = self._loop.now
        # Some clients ask for acks=1 by default, and their users never chose to risk records.
        pending.waits_for_isr = request.acks == ACKS_ALL or (
            request.acks == ACKS_LEADER and not self._has_leader_acks
        )
        if is_short:
            self._dispatch(dispatch, ENTRIES_AT_ONCE)
        else:
            spawn(self._serve_paced(dispatch, pending.connection.hold()))

    async def _serve_paced(self, _Dispatch dispatch, resume_reading):
        cdef PendingProduce pending = dispatch.pending
        pacer = Pacer(pending.connection, outlives_connection=True)
        try:
            try:
                while not pending.request.decode(ENTRIES_AT_ONCE):
                    await pacer.pause()
            except InvalidRequest:
                pending.release()
                raise
            while not self._dispatch(dispatch, ENTRIES_AT_ONCE // 2):
                await pacer.pause()
        except Exception as error:
            pending.connection.fail(error)
        finally:
            resume_reading()

    cdef bint _dispatch(self, _Dispatch dispatch, Py_ssize_t entries) except -1:
        """Deal with up to so many more topics and partitions. True once that is all of them."""
        cdef PendingProduce pending = dispatch.pending
        cdef TopicRecords topic
        cdef Py_ssize_t start, end
        while dispatch.topic_index < len(pending.request.topics):
            if entries <= 0:
                return False
            topic = pending.request.topics[dispatch.topic_index]
            start = dispatch.partition_index
            end = min(len(topic.partitions), start + entries)
            self._enqueue_topic(dispatch, topic, start, end)
            entries -= 1 + end - start
            dispatch.partition_index = end
            if end == len(topic.partitions):
                dispatch.topic_index += 1
                dispatch.partition_index = 0
        if pending.waits_for_isr:
            pending.limit_wait(self._timeouts)
        pending.count_down()
        return True

    cdef int _enqueue_topic(
        self, _Dispatch dispatch, TopicRecords named, Py_ssize_t start, Py_ssize_t end
    ) except -1:
        cdef _WritableTopic topic
        cdef PartitionRecords records
        cdef Py_ssize_t index
        cdef str name = named.name
        try:
            _check_request(dispatch.pending.request)
            topic = dispatch.producer.topics.get(name) or self._find_topic(dispatch, name)
        except Error as error:
            return self._refuse(named.partitions[start:end], error)
        named.name = topic.name  # The response then reads memory that is in the cache.
        for index in range(start, end):
            records = named.partitions[index]
            try:
                self._enqueue(dispatch, topic, records)
            except Error as error:
                dispatch.producer.unknown_producers.forget(PartitionId(topic.id, records.number))
                self._refuse([records], error)
        return 0

    cdef int _enqueue(
        self, _Dispatch dispatch, _WritableTopic topic, PartitionRecords records
    ) except -1:
        cdef _ProducerConnection producer = dispatch.producer
        cdef PendingProduce pending = dispatch.pending
        cdef _LedPartition led = topic.led.get(records.number) or self._find_led(topic, records)
        cdef QueuedBatch batch = QueuedBatch.__new__(QueuedBatch)
        batch.header = _only_batch(records)
        if batch.header.attributes & layout.TRANSACTIONAL:
            self._fence(pending.connection, batch.header)
        batch.partition, batch.topic_id, batch.log_start_offset = led.id, topic.id, NO_OFFSET
        batch.records, batch.pending = records, pending
        cdef ShardQueue queue = producer.queues[led.shard]
        if queue is None:
            queue = producer.queues[led.shard] = RetryingQueue(
                self._broker, self._due, pending.connection, led.shard, producer.unknown_producers
            )
        pending.expect(records)
        return queue.add(batch)

    cdef int _fence(self, Connection connection, BatchHeader header) except -1:
        """A batch that a newer connection has overtaken could join the next transaction."""
        writer = header.producer_id, header.producer_epoch
        if connection.accepted_at < self._newest.get(writer, connection.accepted_at):
            reason = f"Producer {header.producer_id} has since written over a newer connection."
            connection.close(reason)
            raise Unavailable(reason)
        self._newest[writer] = connection.accepted_at
        self._newest.move_to_end(writer)
        if len(self._newest) > MAX_WRITERS:
            self._newest.popitem(last=False)
        return 0

    cdef int _refuse(self, list partitions, error) except -1:
        cdef PartitionRecords records
        for records in partitions:
            records.set_result(produce_code_of(error), NO_OFFSET, NO_OFFSET, str(error))
        kind = InvalidRequest if isinstance(error, KafkaError) else type(error)
        self._broker.refusals[kind.__name__] += len(partitions)
        return 0

    cdef _ProducerConnection _add(self, Connection connection):
        cdef _ProducerConnection producer = _ProducerConnection()
        producer.window, producer.unknown_producers = Window(connection), UnknownProducers()
        producer.queues, producer.topics = [None] * len(self._broker.spec.rings), {}
        self._producers[connection] = producer
        connection.on_close(partial(self._producers.pop, connection))
        return producer

    cdef _WritableTopic _find_topic(self, _Dispatch dispatch, str name):
        rights = self._broker.rights(dispatch.pending.call)
        if rights.limited:
            rights.require("write", "topic", name)
        found = self._broker.topic(name)
        if found.internal:
            raise KafkaError(
                ErrorCode.invalid_topic_exception,
                f"{name} is an internal topic, which you can read but not write.",
            )
        cdef _WritableTopic topic = _WritableTopic()
        topic.id, topic.name, topic.led = found.id, name, {}
        dispatch.producer.topics = self._writable.setdefault(rights, {})
        return dispatch.producer.topics.setdefault(name, topic)

    cdef _LedPartition _find_led(self, _WritableTopic topic, PartitionRecords records):
        cdef _LedPartition led = _LedPartition()
        led.id = PartitionId(topic.id, records.number)
        led.shard = self._broker.shard_leading(led.id)
        topic.led[records.number] = led
        return led

    def _forget_topics(self, change):
        # A connection that finds its topics gone asks again, and then shares new ones.
        for topics in self._writable.values():
            topics.clear()
        self._writable.clear()


cdef int _check_request(ProduceRequest request) except -1:
    if request.version < FIRST_SERVED_VERSION:
        raise KafkaError(
            ErrorCode.unsupported_version,
            f"Produce version {request.version} is older than Kafka 0.11. Upgrade the client.",
        )
    if request.acks not in (ACKS_ALL, ACKS_NONE, ACKS_LEADER):
        raise KafkaError(
            ErrorCode.invalid_required_acks, f"acks is -1, 0 or 1, not {request.acks}."
        )
    return 0


cdef BatchHeader _only_batch(PartitionRecords records):
    """The shard checks the rest."""
    if records.size > MAX_BATCH_BYTES:
        raise MessageTooLarge(
            f"A batch of {records.size:,} bytes is above the limit of {MAX_BATCH_BYTES:,}. "
            "Lower batch.size."
        )
    if records.size > layout.AT_MAGIC and records.start[<int>layout.AT_MAGIC] < layout.MAGIC:
        raise CorruptRecord(
            "The records are in a format from before Kafka 0.11. Upgrade the client."
        )
    if records.size >= layout.AT_RECORDS:
        # Whatever the client has put there, these are the leader's to set.
        layout.put64(records.start + layout.AT_BASE_OFFSET, 0)
        layout.put32(records.start + layout.AT_LEADER_EPOCH, 0)
    cdef BatchHeader header = header_at(records.start, records.size)
    if header.size != records.size:
        raise CorruptRecord(
            f"A partition's records must be exactly one batch, but they have {records.size:,} "
            f"bytes and the first batch {header.size:,}."
        )
    return header
