"""`ListOffsets`: where partitions start and end, and where a time falls in them."""

from itertools import islice

import msgspec

from mq.log import Log, LogDamaged, OffsetForTimeSearch, OutOfFiles, ReadStale, RetentionPreview
from mq.protocol.control import ListOffsets, NoOffsets, Offsets, OpenTransaction
from mq.protocol.errors import Busy, Error, Failure, InvalidRequest, NotLeader, StorageFailed
from mq.protocol.limits import MAX_LISTED_TRANSACTIONS
from mq.protocol.metadata import PartitionId
from mq.protocol.settings import TopicConfig
from mq.replica.context import ShardContext
from mq.replica.effects import Caller
from mq.replica.fetch_response import error_for_reader
from mq.replica.leader import Leader
from mq.replica.partition import HostedReplicas

_MAX_SEARCHING = 64
_Search = OffsetForTimeSearch | RetentionPreview


class ListOffsetsRequests:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._searching = 0

    def receive(self, caller: Caller, request: ListOffsets) -> None:
        if request.with_transactions and len(set(request.partitions)) < len(request.partitions):
            raise InvalidRequest("A request for transactions names each partition once.")
        found = {p: self._offsets(p, request) for p in request.partitions}

        def reply() -> None:
            body = msgspec.json.encode([found[partition] for partition in request.partitions])
            self._context.reply(caller, body)

        if request.timestamp_ms is None and request.changes is None:
            reply()
            return
        if self._searching >= _MAX_SEARCHING:
            raise Busy(f"Node {self._context.me.node} has too many searches by time under way.")
        led = [
            (leader, offsets)
            for partition, offsets in found.items()
            if isinstance(offsets, Offsets) and (leader := self._replicas.leader(partition))
        ]
        configs = {leader.config for leader, _ in led} if request.changes is not None else ()
        changed = {config: config.altered(request.changes or {}) for config in configs}
        searches = [(*each, self._plan(*each, request, changed)) for each in led]

        def searched(results: list[int | Error]) -> None:
            self._searching -= 1
            for (leader, offsets, search), result in zip(searches, results, strict=True):
                search.close()
                found[leader.state.id] = _with_result(leader, offsets, search, result)
            reply()

        self._searching += 1
        self._context.threads.submit(
            lambda: [_run(search) for _, _, search in searches], lambda job: searched(job.result())
        )

    def _plan(
        self,
        leader: Leader,
        offsets: Offsets,
        request: ListOffsets,
        changed: dict[TopicConfig, TopicConfig],
    ) -> _Search:
        if request.timestamp_ms is None:
            return leader.log.plan_retention(changed[leader.config], self._context.wall_ms())
        return leader.log.plan_time_search(request.timestamp_ms, offsets.end)

    def _offsets(self, partition: PartitionId, request: ListOffsets) -> Offsets | NoOffsets:
        try:
            leader = self._replicas.require_leader(partition)
            leader.require_known_end()
        except Error as error:
            return NoOffsets(Failure.of(error))
        log, current = leader.log, leader.state.leader_epoch
        start_epoch = log.epoch_at(log.start_offset)
        return Offsets(
            log.start_offset,
            log.high_watermark,
            log.stable_offset,
            log.size_bytes,
            transactions=_open_transactions(log) if request.with_transactions else (),
            leader_epoch=current,
            start_epoch=current if start_epoch is None else start_epoch,
            epoch_end=_epoch_end(log, request.leader_epoch, current),
            boundaries=leader.boundaries(),
            has_kafka_clients=partition.topic_id in self._context.metrics.kafka_topics,
        )


def _epoch_end(log: Log, requested: int | None, current: int) -> tuple[int, int] | None:
    """The log knows only of epochs in which something was written."""
    if requested is None or requested > current:
        return None
    epoch, end_offset = log.end_of_epoch(requested)
    return requested if epoch is None or requested == current else epoch, end_offset


def _open_transactions(log: Log) -> tuple[OpenTransaction, ...]:
    return tuple(
        OpenTransaction(id, state.epoch, first_offset, state.round)
        for id, first_offset in islice(log.producers.transactions.items(), MAX_LISTED_TRANSACTIONS)
        if (state := log.producers.get(id))
    )


def _run(search: _Search) -> int | Error:
    try:
        return search.run()
    except ReadStale:
        return NotLeader("The log changed during the search.")
    except (LogDamaged, OutOfFiles, StorageFailed) as error:
        return error


def _with_result(
    leader: Leader, offsets: Offsets, search: _Search, result: int | Error
) -> Offsets | NoOffsets:
    if isinstance(result, int):
        if isinstance(search, RetentionPreview):
            return msgspec.structs.replace(offsets, start_if_changed=result)
        record = search.record if result < offsets.end else None
        return msgspec.structs.replace(offsets, at_time=result, record_at_time=record)
    if not result.retriable:
        cause, result = result, error_for_reader(leader, result)
        leader.read_failed(cause)
    return NoOffsets(Failure.of(result))
