"""Produce requests: each batch is checked and given to its leader, and one reply covers them all.

The coordinator writes its internal topics and the transactions' markers the same way.
`mq.protocol.produce` describes the bytes.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from mq.protocol.produce_layout cimport (
    RESUMES,
    TELL_STARTS,
    WAIT_FOR_ISR,
    RequestOpening,
    ResultOpening,
    TableEntry,
)
from mq.protocol.wire cimport KIND_COORDINATOR_PRODUCE
from mq.records cimport layout
from mq.records.batch cimport BatchHeader, header_at
from mq.records.contents cimport check_batch
from mq.records.memory cimport window
from mq.replica.commit cimport BaseLeader, Waiter
from mq.replica.turn cimport observe

import msgspec

from mq.protocol import limits
from mq.protocol.errors import Busy, Error, Failure, InvalidRequest
from mq.protocol.metadata import PartitionId
from mq.replica import transactions
from mq.replica.effects import Reply

cdef enum:
    MAX_WITHHELD = 4096
    FLAGS = WAIT_FOR_ISR | RESUMES | TELL_STARTS
    NO_START = -1

cdef Py_ssize_t MAX_ENTRIES = limits.MAX_REQUEST_ENTRIES
cdef Py_ssize_t MAX_BATCH_BYTES = limits.MAX_BATCH_BYTES
cdef Py_ssize_t MAX_BODY_BYTES = limits.MAX_BODY_BYTES


@cython.final
@cython.freelist(256)
cdef class _PendingProduce:
    """A request, and its reply as far as that is known."""

    cdef ProduceRequests requests
    cdef bytes client
    cdef Header header
    cdef double received_at
    cdef bytes body  # It is not shared until it is whole. The failures' texts are not yet in it.
    cdef int64_t* starts  # NULL unless they are wanted
    cdef ResultOpening* results
    cdef dict failures
    cdef Py_ssize_t unresolved
    cdef Py_ssize_t checked_bytes

    cdef int resolve(self, Py_ssize_t number, result) except -1:
        if isinstance(result, int):
            self.results[number].base_offset = result
        else:
            self.requests._context.metrics.refused(result)
            if self.failures is None:
                self.failures = {}
            text = self.failures[number] = msgspec.json.encode(Failure.of(result))
            self.results[number].failure_size = len(text)
        self.unresolved -= 1
        if not self.unresolved:
            self.requests._finished.append(self)
        return 0

    cdef object reply(self):
        cdef bytes body = self.body
        cdef Py_ssize_t number, end, start = 0
        if self.failures is not None:
            parts = []
            for number in sorted(self.failures):
                end = <char*>(self.results + number + 1) - PyBytes_AS_STRING(self.body)
                parts += body[start:end], self.failures[number]
                start = end
            body = b"".join([*parts, body[start:]])
        return Reply(self.client, self.header.reply(len(body)), body)


@cython.final
cdef class _BatchWaiter(Waiter):
    cdef _PendingProduce request
    cdef Py_ssize_t number

    cpdef resolve(self, result):
        self.request.resolve(self.number, result)


@cython.final
cdef class ProduceRequests:
    def __cinit__(self, BaseContext context not None, replicas):
        self._context, self._replicas = context, replicas
        self._finished = []

    def add_partitions(self, caller, request):
        self._context.check_coordinator(request.coordinator_epoch)
        failures = []
        for partition in request.partitions:
            try:
                leader = self._replicas.require_leader(partition)
                leader.add_to_transaction(
                    request.producer_id, request.producer_epoch, request.round
                )
                failures.append(None)
            except Error as error:
                failures.append(Failure.of(error))
        self._context.reply(caller, msgspec.json.encode(failures))

    cdef int receive(
        self, bytes client, Header header, rights, uint8_t* body, Py_ssize_t size
    ) except -1:
        """The body is stamped where it lies, and is not kept."""
        cdef uint64_t epoch = 0
        cdef Py_ssize_t skipped = sizeof(epoch) if header.code == KIND_COORDINATOR_PRODUCE else 0
        cdef RequestOpening* opening = _read_table(body, size, skipped)
        if skipped:
            memcpy(&epoch, body, skipped)
            self._context.check_coordinator(epoch)
        if len(self._finished) >= MAX_WITHHELD:
            raise Busy(f"The disk of node {self._context.me.node} is behind.")
        cdef _PendingProduce request = _begin(self, client, header, opening)
        cdef TableEntry* entries = <TableEntry*>(opening + 1)
        cdef uint8_t* batch = <uint8_t*>(entries + opening.count)
        cdef Py_ssize_t number
        limited_rights = rights if rights.limited else None
        for number in range(opening.count):
            try:
                _append(request, number, &entries[number], batch, opening.flags, limited_rights)
            except Error as error:
                request.resolve(number, error)
            batch += entries[number].size
        return 0

    cdef int release(self, bint despite_the_disk) except -1:
        """Send the finished replies. While the disk is behind they wait, and so do producers."""
        cdef _PendingProduce request
        if self._finished and (despite_the_disk or not self._context.storage.congested):
            latencies = self._context.metrics.produce_latencies
            for request in self._finished:
                self._context.effects.append(request.reply())
                observe(latencies, self._context.now() - request.received_at)
            self._finished.clear()
        return 0


cdef RequestOpening* _read_table(uint8_t* body, Py_ssize_t size, Py_ssize_t start) except NULL:
    """Raises unless the table at `start`, and the batches that it lists, fill the body exactly."""
    cdef RequestOpening* opening = <RequestOpening*>(body + start)
    cdef int64_t end = start + sizeof(RequestOpening)
    cdef Py_ssize_t number
    if end <= size:
        if opening.flags & ~FLAGS or not 0 < opening.count <= MAX_ENTRIES:
            raise InvalidRequest(
                f"A produce request has flags below {FLAGS + 1} and 1 to {MAX_ENTRIES} "
                f"batches, not flags {opening.flags} and {opening.count}."
            )
        end += opening.count * sizeof(TableEntry)
    if end > size:
        raise InvalidRequest(f"The message ends at byte {size:,}, inside one of its fields.")
    for number in range(opening.count):
        end += (<TableEntry*>(opening + 1))[number].size
    if end != size:
        raise InvalidRequest(f"The request lists {end:,} bytes but has {size:,}.")
    return opening


cdef _PendingProduce _begin(
    ProduceRequests requests, bytes client, Header header, RequestOpening* opening
):
    cdef _PendingProduce request = _PendingProduce.__new__(_PendingProduce)
    cdef Py_ssize_t number, starts = opening.count if opening.flags & TELL_STARTS else 0
    request.requests, request.client, request.header = requests, client, header
    request.received_at, request.unresolved = requests._context.now(), opening.count
    request.body = PyBytes_FromStringAndSize(
        NULL, starts * sizeof(int64_t) + opening.count * sizeof(ResultOpening)
    )
    cdef int64_t* body = <int64_t*>PyBytes_AS_STRING(request.body)
    request.starts, request.results = body if starts else NULL, <ResultOpening*>(body + starts)
    for number in range(starts):
        request.starts[number] = NO_START
    for number in range(opening.count):
        request.results[number] = ResultOpening(0, 0)
    return request


cdef int _append(
    _PendingProduce request,
    Py_ssize_t number,
    const TableEntry* entry,
    uint8_t* batch,
    uint8_t flags,
    limited_rights,
) except -1:
    cdef BaseContext context = request.requests._context
    cdef bint from_coordinator = request.header.code == KIND_COORDINATOR_PRODUCE
    if limited_rights is not None:
        limited_rights.require_topic("write", entry.topic_id)
    role = context.roles.get((entry.topic_id, entry.number))
    if not isinstance(role, BaseLeader):
        raise request.requests._replicas.refusal(PartitionId(entry.topic_id, entry.number))
    cdef BaseLeader leader = <BaseLeader>role
    if leader.internal and not from_coordinator:
        raise InvalidRequest(
            f"{context.view.name_of(leader.partition)} belongs to an internal topic, "
            "which you can read but not write. Send to another topic."
        )
    if request.starts != NULL:  # Only the Kafka listener asks for them.
        request.starts[number] = leader.log.get_start_offset()
        (<set>context.metrics.kafka_topics).add(leader.partition[0])
    cdef _BatchWaiter waiter = _BatchWaiter.__new__(_BatchWaiter)
    waiter.request, waiter.number = request, number
    cdef BatchHeader header
    if from_coordinator and header_at(batch, entry.size).attributes & layout.CONTROL:
        epoch = context.view.coordinator_epoch
        header = transactions.check_marker(window(batch, entry.size), epoch)
        return leader.append_marker(batch, header, waiter)
    if request.checked_bytes >= MAX_BODY_BYTES:
        raise Busy("The request expands to more than a shard checks at one time.")
    # A batch that fails its check may have been expanded to the limit first.
    cdef Py_ssize_t expanded_bytes = 0
    request.checked_bytes += MAX_BATCH_BYTES
    header = check_batch(
        batch, entry.size, leader._max_record_bytes, leader._compacts, &expanded_bytes
    )
    request.checked_bytes += expanded_bytes - MAX_BATCH_BYTES
    if limited_rights is not None:
        limited_rights.require_producer(header.producer_id)
    if from_coordinator and header.attributes & layout.TRANSACTIONAL:
        leader.add_to_transaction(header.producer_id, header.producer_epoch)
    return leader.append(batch, header, flags, entry.placed_for, request.client, waiter)
